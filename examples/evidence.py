"""Explain a pretrained sentiment model, DistilBERT, through the predictor interface.

    python examples/evidence.py [FOLDER]

The two modalities are a review's text and its title, and a row is one token's embedding. The
model runs anew under every mask, so a hidden word is really gone. The reviews are generated, with
the word that carries the sentiment recorded as the known span.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import counterprobe
from counterprobe.evidence import Evidence

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FRAMES = ("the ending was {} to me", "a {} cast for this story", "{} is my word for it")
WORDS = (("awful", "boring", "dreadful"), ("wonderful", "brilliant", "superb"))
TITLES = ("my review", "film notes", "last night")


class Sentiment(torch.nn.Module):
    """As a torch module, it is also compared with a copy of itself that has fresh weights."""

    def __init__(self, model, tokenizer):
        super().__init__()
        self.model = model
        self.marks = [tokenizer.cls_token_id, tokenizer.sep_token_id]

    def forward(self, features, visible):
        count = len(visible["text"])
        start, end = (
            self.model.get_input_embeddings().weight[self.marks].expand(count, -1, -1).split(1, 1)
        )
        always = visible["text"].new_ones(count, 1)
        # Rows 0 and -1 of the text are [CLS] and [SEP], which this model cannot do without.
        rows = torch.cat([start, features["title"], features["text"][:, 1:-1], end], dim=1)
        mask = torch.cat([always, visible["title"], visible["text"][:, 1:-1], always], dim=1)
        return {"logits": self.model(inputs_embeds=rows, attention_mask=mask).logits}


def write_reviews(path, model, tokenizer):
    reviews = [
        (frame.format(word), frame.split().index("{}") + 1, title, label)
        for label, words in enumerate(WORDS)
        for frame, word, title in zip(FRAMES, words, TITLES, strict=True)
    ]
    texts, places, titles, labels = map(list, zip(*reviews, strict=True))
    embeddings = model.get_input_embeddings().weight.detach().numpy()
    ids = np.array(tokenizer(texts)["input_ids"])
    np.savez(
        path,
        text=embeddings[ids],
        title=embeddings[np.array(tokenizer(titles, add_special_tokens=False)["input_ids"])],
        text_bert=np.stack([ids, np.ones_like(ids), np.zeros_like(ids)], axis=1),
        text_spans=np.array(places)[:, None] + np.array([0, 1]),
        raw_text=texts,
        classification_labels=labels,
        class_names=["negative", "positive"],
    )


def main():
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/example-evidence")
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    write_reviews(folder / "reviews.npz", model, tokenizer)
    predictor = Sentiment(model, tokenizer).eval()
    study = Evidence(folder / "reviews.npz", predictor, tokenizer=MODEL, controls=3)
    run = counterprobe.run(study, folder / "run")
    for name in ("comprehensiveness", "known_spans_text"):
        print(run.findings[name].text)
    print(f"Report: {run.path / 'report.html'}")


if __name__ == "__main__":
    main()
