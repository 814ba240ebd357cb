"""Published models with their weights, which are downloaded from the Hugging Face hub."""

import pytest
import torch
from ocl.networks import assert_near, compare_training

pytestmark = pytest.mark.slow

SENTENCES = ["The ferry leaves at dawn, whatever the weather.", "Bring a coat."]


@pytest.fixture(autouse=True)
def _without_hub_kernels(monkeypatch):
    """With them, `train()` refuses a device that transformers has not heard of."""
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")


def load(kind, name):
    transformers = pytest.importorskip("transformers", reason="needs `pip install 'opwright[models]'`")
    try:
        return getattr(transformers, kind).from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")


# Among millions of ReLUs, rounding switches a few. That puts the CPU's own float32 gradients 0.5% off in the ResNet.
@pytest.mark.parametrize(("name", "slack"), [("microsoft/resnet-50", 5e-3), ("google/vit-base-patch16-224", 1e-3)])
def test_an_image_classifier(name, slack):
    model = load("AutoModelForImageClassification", name)
    compare_training(model, [torch.randn(2, 3, 224, 224)], lambda result: result.logits, slack)


def test_a_sentence_encoder_on_a_padded_batch():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = load("AutoTokenizer", name)(SENTENCES, padding=True, return_tensors="pt")
    inputs = [batch["input_ids"], batch["attention_mask"]]
    compare_training(load("AutoModel", name), inputs, lambda result: result.last_hidden_state)


def test_a_language_model():
    tokens = load("AutoTokenizer", "distilbert/distilgpt2")(SENTENCES[0], return_tensors="pt")["input_ids"]
    model = load("AutoModelForCausalLM", "distilbert/distilgpt2")
    compare_training(model, [tokens], lambda result: result.logits)

    expected = model(tokens, labels=tokens).loss.detach()
    tokens, model = tokens.to("ocl"), model.to("ocl")
    assert_near(model(tokens, labels=tokens).loss.detach(), expected, 1e-4)
    model.train()(tokens, labels=tokens).loss.backward()  # with dropout
    assert all(parameter.grad.cpu().isfinite().all() for parameter in model.parameters())


def test_greedy_generation_gives_the_cpus_tokens():
    batch = load("AutoTokenizer", "distilbert/distilgpt2")(SENTENCES[0], return_tensors="pt")
    model, options = load("AutoModelForCausalLM", "distilbert/distilgpt2"), {"max_new_tokens": 30, "do_sample": False}
    expected = model.generate(**batch, **options)
    assert model.to("ocl").generate(**batch.to("ocl"), **options).tolist() == expected.tolist()
