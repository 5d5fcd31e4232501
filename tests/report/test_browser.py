"""Reports as a co-author meets them: one file, in a browser, on a phone, in the dark, on paper."""

import base64
import io
import re
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from marionette_driver import Wait
from pypdf import PdfReader

import counterprobe
from benchmarks.evidence_contest import write_video
from counterprobe.codes import Codes
from counterprobe.evidence import Evidence
from counterprobe.evidence.report import gallery
from counterprobe.grounding import Grounding
from tests.evidence.cases import additive, save
from tests.grounding.scenes import write_lines
from tests.grounding.toy import MaskableToy, about_boxes, red_cells
from tests.report.chromium import open_browser
from tests.report.firefox import open_firefox

PHONE, DESKTOP, A4 = ({"width": w, "height": h} for w, h in [(390, 844), (1280, 800), (680, 1000)])
UNFOLD = "document.querySelectorAll('details').forEach(details => details.open = true)"
CUT_OFF = """() => [document.documentElement, ...document.querySelectorAll('.scroll, dialog[open]')]
    .filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.innerText.slice(0, 80))"""
# The numbers whose unit may begin another line.
BROKEN_AMOUNTS = """() => [...document.querySelectorAll('main :not(style, option, svg *)')]
    .filter(e => getComputedStyle(e).whiteSpace !== 'nowrap').flatMap(e => [...e.childNodes])
    .map(node => node.data ?? '').filter(text => /\\d (%|(points|nats|bits|s)\\b)/.test(text))"""
# Each visible text's size in pixels, and its contrast with what lies behind it as WCAG defines it.
LETTERS = """() => {
  const channels = colour => colour.match(/[\\d.]+/g).map(Number);
  const light = colour => channels(colour).slice(0, 3).map(c => (c / 255) ** 2.2)
    .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = e => { const c = getComputedStyle(e).backgroundColor;
    return (channels(c)[3] ?? 1) === 1 ? c : behind(e.parentElement); };
  return [...document.querySelectorAll('body *')]
    .filter(e => e.checkVisibility() && [...e.childNodes].some(n => n.data?.trim()))
    .map(e => { const style = getComputedStyle(e), ratio = light(style.color) / light(behind(e));
      return [parseFloat(style.fontSize), Math.max(ratio, 1 / ratio), e.textContent]; });
}"""


def grounding(folder, count=60, name="run"):
    """Wrong answers, groups, masks, and a list that is longer than a sheet of paper."""

    def worths(image, words):
        return np.r_[red_cells(image), [0.1] * len(words), -6 * ("dog" in words)]

    places = np.random.default_rng(0).integers(7, size=(count, 2)) * 8
    questions = about_boxes([(x, y, 16, 16) for x, y in places.tolist()], ("cat", "cow", "dog"))
    questions = [replace(own, fields={"site": "AB"[n % 2]}) for n, own in enumerate(questions)]
    study = Grounding(questions, "toy", probes=["regions"], controls=2, by="site", previews=6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("counterprobe.grounding.job.model_of", lambda _: MaskableToy(worths))
        return counterprobe.run(study, folder / name, report=name == "run")


def comparison(folder):
    runs = [grounding(folder, count, name) for name, count in (("small", 12), ("large", 14))]
    return counterprobe.compare(runs, folder / "run")


def evidence(folder):
    """Wrong predictions, frames, words, and more samples than cards."""
    ids = [f"clip-{n}" for n in range(14)]
    write_video(folder / "clip-0.mp4", 2, 2)
    for name in ids[1:]:
        shutil.copy(folder / "clip-0.mp4", folder / f"{name}.mp4")
    words = ["one two three four five six seven eight nine ten eleven twelve"] * 14
    labels = np.arange(14) % 2
    data = save(folder / "d.npz", 14, id=ids, raw_text=words, classification_labels=labels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gallery, "MOST_CARDS", 8)
        return counterprobe.run(Evidence(data, additive, controls=2, videos=folder), folder / "run")


def unclear(folder):
    """Codes that know only their own letter."""
    letters = np.random.default_rng(0).integers(4, size=(48, 40))
    records = [{"sequence": "".join(np.array(list("ACGU"))[row])} for row in letters]
    np.savez(folder / "codes.npz", codes=letters.ravel(), sid=np.arange(48).repeat(40))
    study = Codes(write_lines(folder / "rna.jsonl", records), codes=folder / "codes.npz", k=2)
    return counterprobe.run(study, folder / "run")


def partial(folder):
    with zipfile.ZipFile(Path(__file__).parents[1] / "released/runs-format-1.zip") as archive:
        archive.extractall(folder)
    (run := counterprobe.Run(folder / "killed")).report()
    return run


RUNS = {
    "grounding": grounding,
    "evidence": evidence,
    "unclear": unclear,
    "partial": partial,
    "comparison": comparison,
}
every_report = pytest.mark.parametrize("kind", RUNS)
with_a_list = pytest.mark.parametrize("kind", ["grounding", "evidence"])


@pytest.fixture(scope="module")
def made():
    return {}


@pytest.fixture
def run(kind, made, tmp_path_factory):
    if kind not in made:
        made[kind] = RUNS[kind](tmp_path_factory.mktemp(f"report-{kind}"))
    return made[kind]


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


@pytest.fixture
def page(run, browser, tmp_path):
    """The report, sent alone."""
    errors = []
    with browser.new_page(viewport=DESKTOP) as opened:
        opened.on("pageerror", lambda error: errors.append(error))
        opened.goto(Path(shutil.copy(run.path / "report.html", tmp_path)).as_uri())
        yield opened
    assert not errors


def shown(page):
    return page.locator("#samples tbody tr:visible").count()


def downloaded(page, link):
    with page.expect_download() as download:
        link.click()
    return download.value.path().read_bytes()


@every_report
def test_the_first_screen_has_the_question_the_answer_and_the_contents(page, run, kind):
    parts = page.locator(".opening dt").all_inner_texts()
    first = "The runs" if kind == "comparison" else "What the model was asked"
    assert parts == [first, "What we did", "The answer"]
    assert all(len(text) > 30 for text in page.locator(".opening dd").all_inner_texts())
    assert page.locator("nav").bounding_box()["y"] < DESKTOP["height"]
    assert not re.search(r"[a-z]_[a-z]|\de[−-]\d|\bnan\b", page.inner_text(".opening"))
    assert ("Partial run" in page.inner_text("header")) == (kind == "partial")
    if kind == "unclear":
        assert next(iter(run.findings.values())).verdict == "unclear"
        assert page.locator(".answer .verdict.good").count() == 0


@every_report
def test_each_finding_has_a_plain_title_and_says_whether_it_is_good_news(page, run):
    titles = page.locator(":is(.headline, .finding) > :first-child:has(.verdict)")
    assert titles.count() == len(run.findings)
    assert not [title for title in titles.all_inner_texts() if "_" in title]
    assert page.locator(".key").first.locator(".verdict").count() == 4


@every_report
def test_no_link_is_dead_and_each_figure_comes_with_its_pdf_and_numbers(page, run):
    links = page.eval_on_selector_all("[href]", "all => all.map(a => a.getAttribute('href'))")
    ids = page.eval_on_selector_all("[id]", "all => all.map(element => '#' + element.id)")
    assert len(set(ids)) == len(ids)
    assert {link for link in links if not link.startswith("data:")} <= set(ids)
    assert "--csv" in page.inner_text("main")
    figures = page.locator("figure.plot").all()
    for figure in figures:
        assert figure.locator("a[download$='.pdf']").count() == 1
        assert figure.locator("table").count() == figure.locator("a[download$='.csv']").count() > 0
    pdf, csv = figures[0].locator("a[download]").all()[:2]
    assert (
        downloaded(page, pdf) == (run.path / "figures" / pdf.get_attribute("download")).read_bytes()
    )
    numbers, table = (
        pd.read_csv(io.BytesIO(downloaded(page, csv))),
        figures[0].locator("table").first,
    )
    assert list(numbers) == table.locator("th").all_text_contents()
    assert len(numbers) == table.locator("tbody tr").count()


@every_report
def test_it_is_readable_on_a_phone_in_the_dark_and_on_paper(page):
    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme="dark")
    page.reload()
    page.evaluate(UNFOLD)
    assert page.evaluate(CUT_OFF) == page.evaluate(BROKEN_AMOUNTS) == []
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(23, 24, 26)"
    assert [text for size, ratio, text in page.evaluate(LETTERS) if size < 10 or ratio < 4.5] == []
    # Figures have 200 dots to the inch, and their small labels are 8 points high.
    scales = page.eval_on_selector_all(".plot img", "all => all.map(i => i.width / i.naturalWidth)")
    assert min(scales) * 200 * 8 / 72 > 9

    page.reload()
    page.set_viewport_size(A4)
    page.emulate_media(media="print")
    assert page.evaluate(CUT_OFF) == []
    tables = "[...document.querySelectorAll('table')].filter(t => !t.closest('details.long'))"
    assert page.evaluate(f"{tables}.every(table => table.checkVisibility())")
    assert page.evaluate(
        "[...document.querySelectorAll('.scroll')].every(s => s.scrollHeight <= s.clientHeight + 1)"
    )
    assert [text for _, ratio, text in page.evaluate(LETTERS) if ratio < 4.5] == []


@with_a_list
def test_wrong_answers_are_marked_and_the_filter_survives_leaving(page):
    wrong, everything = page.locator("#samples tr[data-wrong]").count(), shown(page)
    assert 0 < wrong < everything
    page.check("[name=wrong]")
    page.goto("about:blank")
    page.go_back()
    assert page.is_checked("[name=wrong]")
    assert (shown(page), page.inner_text("#filters output")) == (wrong, f"{wrong} shown")
    page.uncheck("[name=wrong]")
    page.fill("[name=search]", "no such text")
    assert shown(page) == 0


@pytest.mark.parametrize("kind", ["evidence"])
def test_the_search_finds_transcripts_and_forgives_the_keyboard(page):
    page.evaluate("document.querySelector('#samples td:nth-child(2)').textContent = '−7.25'")
    for typed, count in {"Eleven twelve": 14, "clip-13 ": 1, "-7.25": 1}.items():
        page.fill("[name=search]", typed)
        assert shown(page) == count


def check_printing(pdf):
    sheets = [" ".join(sheet.extract_text().split()) for sheet in PdfReader(io.BytesIO(pdf)).pages]
    with_rows = [
        sheet for sheet in sheets if re.search(r"here .* yes .*(right|wrong) c\w\w [AB]", sheet)
    ]
    assert len(with_rows) > 1
    assert all("expected" in sheet and "result" in sheet for sheet in with_rows)
    assert "Library versions" in "".join(sheets) and "numpy" in "".join(sheets)


@pytest.mark.parametrize("kind", ["grounding"])
def test_the_printed_list_repeats_its_headings(page):
    check_printing(page.pdf())


@pytest.mark.parametrize("kind", ["evidence"])
def test_printing_unfolds_no_long_table(page):
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("details.long").count()
    printed = page.locator("table:not(#samples):visible").all()
    assert 0 < max(table.locator("tbody tr").count() for table in printed) <= 40


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    with open_firefox(folder := tmp_path_factory.mktemp("firefox")) as opened:
        yield opened, folder / "downloads"


@with_a_list
def test_firefox_downloads_opens_cards_and_prints(firefox, run, kind):
    (browser, downloads), css = firefox, "css selector"
    browser.navigate((run.path / "report.html").as_uri())

    def until(condition):
        Wait(browser, timeout=60).until(lambda _: condition())

    def opened():
        return [each.get_attribute("id") for each in browser.find_elements(css, "dialog[open]")]

    for link in browser.find_elements(css, "a[download]")[:2]:
        name = link.get_attribute("download")
        link.click()
        saved, own = downloads / name, (run.path / "figures" / name).read_bytes()
        until(lambda saved=saved, own=own: saved.exists() and saved.read_bytes() == own)
    browser.find_elements(css, "[data-card]")[-1].click()
    browser.find_element(css, "#card figure img").click()
    assert opened() == ["card", "picture"]
    for left in (["card"], []):
        browser.execute_script("history.back()")
        until(lambda left=left: opened() == left)
    if kind == "grounding":
        # The client has no method for WebDriver's printing.
        check_printing(base64.b64decode(browser._send_message("WebDriver:Print", {}, key="value")))


@with_a_list
def test_a_card_has_a_name_and_an_address_and_its_picture_can_be_enlarged(page):
    links = page.locator("[data-card]")
    assert len(set(links.evaluate_all("all => all.map(a => a.ariaLabel)"))) == links.count() > 1
    page.set_viewport_size(PHONE)
    links.last.click()
    address, text = page.url, page.inner_text("#card")
    assert page.evaluate(CUT_OFF) == []
    page.go_back()
    page.wait_for_selector("#card", state="hidden")
    page.goto("about:blank")
    page.goto(address)
    assert page.inner_text("#card") == text
    page.set_viewport_size(DESKTOP)
    (small := page.locator("#card figure img").first).click()
    assert (
        page.locator("#picture img").bounding_box()["width"] > 1.3 * small.bounding_box()["width"]
    )
    page.go_back()
    page.wait_for_selector("#picture", state="hidden")
    small.click()
    page.click("#picture form button")
    page.wait_for_function("() => !history.state?.enlarged")
    page.click("#card form button")
    page.wait_for_url(address.split("#")[0])


@pytest.mark.parametrize("kind", ["evidence"])
def test_a_card_says_what_decided_and_is_printed_once(page, run):
    shapley = run.table("shapley").query("output == 'class'")
    segments = run.table("segments").query("output == 'class'")
    # For the text, a card names the words that were hidden alone, not the map's wider windows.
    starts = run.table("bins").rename(columns={"bin": "first_bin"}).query("modality == 'text'")
    words = run.table("words").query("output == 'class' and marked")
    words = words.merge(starts[["sample", "first_bin", "modality", "start_s"]])
    segments = pd.concat([segments.query("modality != 'text'"), words], ignore_index=True)
    explained = 0
    for link in page.locator("[data-card]").all():
        sample = int(link.get_attribute("data-card"))
        values = shapley[shapley["sample"] == sample].set_index("modality")["value"]
        own = segments[segments["sample"] == sample]
        link.click()
        text, decided = page.inner_text("#card"), page.inner_text("#card .decided")
        page.keyboard.press("Escape")
        assert f"was {values.idxmax()} " in decided
        if len(support := own[(own.modality == values.idxmax()) & (own.score > 0)]):
            assert f"{support.start_s[support.score.idxmax()]:.2f}–" in decided
        for name, rows in own.groupby("modality"):
            differs = values[name] * rows.score[rows.score.abs().idxmax()] < 0
            assert (f"As a whole, {name} speaks" in text) == differs
            explained += differs
        assert "Router" not in text
    assert explained
    # The typical card is on the page already, and is not printed again.
    page.locator(f"a[data-card]:not([data-card='{run.metrics['typical_sample']}'])").last.click()
    decided = page.inner_text("#card .decided")
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert not page.is_visible("#card")
    assert page.inner_text("#printed-card .decided") == decided
