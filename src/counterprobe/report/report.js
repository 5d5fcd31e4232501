(() => {
  // The page keeps no script element, so that one which came in with users' text would stand out.
  document.currentScript.remove();
  const [card, picture, filters, table, printedCard] = ["card", "picture", "filters", "samples", "printed-card"].map(
    (id) => document.getElementById(id),
  );
  const rows = table ? [...table.tBodies[0].rows] : [];
  const fields = filters ? [...filters.querySelectorAll("input, select")] : [];
  const collator = new Intl.Collator(undefined, { numeric: true });

  // A keyboard has no minus sign and no fixed space.
  const plain = (text) => text.toLowerCase().replaceAll("−", "-").replace(/\s+/g, " ");

  function keeps(field, row) {
    if (field.type === "checkbox") return !field.checked || row.dataset.filters.split(" ").includes(field.value);
    if (!field.value) return true;
    if (field.type !== "search") return row.cells[field.dataset.column].textContent === field.value;
    const texts = [row.dataset.searched ?? "", ...[...row.cells].map((cell) => cell.textContent)];
    return texts.some((text) => plain(text).includes(plain(field.value).trim()));
  }

  function filter() {
    for (const row of rows) row.hidden = !fields.every((field) => keeps(field, row));
    if (filters) filters.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} shown`;
  }

  const setting = (field) => (field.type === "checkbox" ? "checked" : "value");
  const state = (more) => ({ filters: fields.map((field) => field[setting(field)]), ...more });

  function restoreFilters() {
    history.state?.filters?.forEach((value, index) => fields[index] && (fields[index][setting(fields[index])] = value));
    filter();
  }

  function sort(heading) {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentNode.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const isEmpty = (cell) => ["", "–"].includes(cell.textContent);
    rows.sort((first, second) => {
      const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
      // Empty cells go last in either direction.
      if (isEmpty(a) || isEmpty(b)) return isEmpty(a) - isEmpty(b);
      if ("value" in a.dataset) return sign * (a.dataset.value - b.dataset.value);
      return sign * collator.compare(a.textContent, b.textContent);
    });
    table.tBodies[0].append(...rows);
  }

  function offerToEnlarge(parent) {
    for (const image of parent.querySelectorAll("figure img")) {
      Object.assign(image, { tabIndex: 0, role: "button", title: "Enlarge", ariaLabel: `Enlarge: ${image.alt}` });
    }
  }

  function enlarge(image) {
    const large = Object.assign(new Image(), { src: image.src, alt: image.alt });
    large.className = image.closest(".plot") ? "plot" : "";
    const caption = Object.assign(document.createElement("p"), { className: "caption", textContent: image.alt });
    picture.lastElementChild.replaceChildren(large, caption);
    picture.showModal();
    history.pushState(state({ enlarged: true }), "");
  }

  // Spans, since a fixed space would be missed by searches and carried along by copies.
  function keepUnitsWithNumbers(parent) {
    const amount = /(\d (?:%|(?:points?|nats?|bits?(?:\/s)?|m?s|seconds?|k?Hz)\b)|\b[np] [=<] \d)/;
    const walker = document.createTreeWalker(parent, NodeFilter.SHOW_TEXT);
    const texts = [];
    while (walker.nextNode()) if (amount.test(walker.currentNode.data)) texts.push(walker.currentNode);
    for (const text of texts.filter((text) => !text.parentNode.closest("style, svg, option, .amount"))) {
      const span = (textContent) => Object.assign(document.createElement("span"), { className: "amount", textContent });
      text.replaceWith(...text.data.split(amount).map((piece, index) => (index % 2 ? span(piece) : piece)));
    }
  }

  function followAddress() {
    const source = /^#card-\d+$/.test(location.hash) && document.getElementById(location.hash.slice(1));
    if (!source) return card.close();
    card.lastElementChild.innerHTML = source.innerHTML;
    offerToEnlarge(card);
    keepUnitsWithNumbers(card);
    if (!card.open) card.showModal();
    card.scrollTop = 0;
  }

  function openCard(link) {
    // A closed card leaves its step in the history to the next, so that Back needs no extra presses.
    history[history.state?.closedCard ? "replaceState" : "pushState"](state(), "", link.hash);
    followAddress();
  }

  addEventListener("popstate", () => picture.close());
  picture.addEventListener("close", () => history.state?.enlarged && !picture.open && history.back());
  card.addEventListener("close", () => {
    if (card.open || !location.hash.startsWith("#card-")) return;
    history.replaceState(state({ closedCard: true }), "", location.href.split("#")[0]);
  });
  document.addEventListener("click", (event) => {
    const { target } = event;
    if (target === card || target === picture) target.close();
    else if (target.matches("img[role=button]")) enlarge(target);
    else if (target.matches("#samples th button, #samples th:has(button)")) sort(target.closest("th"));
    else if (target.dataset.card && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      openCard(target);
    }
  });
  document.addEventListener("keydown", (event) => {
    if (["Enter", " "].includes(event.key) && event.target.matches("img[role=button]")) {
      event.preventDefault();
      enlarge(event.target);
    }
  });
  filters?.addEventListener("submit", (event) => event.preventDefault());
  filters?.addEventListener("input", () => {
    filter();
    history.replaceState({ ...history.state, ...state() }, "");
  });
  addEventListener("pageshow", restoreFilters);
  addEventListener("hashchange", () => {
    history.replaceState({ ...history.state, ...state() }, "");
    followAddress();
  });

  let unfolded = [];
  addEventListener("beforeprint", () => {
    unfolded = [...document.querySelectorAll("details:not([open], .long)")];
    for (const details of unfolded) details.open = true;
    // A dialog would be repeated on every sheet, so its card is printed below the list.
    const isOnlyInDialog = card.open && document.getElementById(location.hash.slice(1))?.matches("template");
    if (isOnlyInDialog) printedCard.innerHTML = card.lastElementChild.innerHTML;
  });
  addEventListener("afterprint", () => {
    for (const details of unfolded) details.open = false;
    printedCard?.replaceChildren();
  });

  offerToEnlarge(document);
  keepUnitsWithNumbers(document.body);
  restoreFilters();
  followAddress();
})();
