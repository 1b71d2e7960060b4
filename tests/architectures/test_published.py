"""Models from the Hugging Face Hub, each under the licence on its page, as `from_pretrained` loads them."""

import pytest
import torch
import transformers

import shardkeep as sk
from support.models import assert_same

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "LlamaForCausalLM",
    "distilbert/distilgpt2": "GPT2LMHeadModel",
    "google-t5/t5-small": "T5ForConditionalGeneration",
    "google-bert/bert-base-uncased": "BertForPreTraining",
    "google/vit-base-patch16-224": "ViTForImageClassification",
    "facebook/dinov2-small": "Dinov2Model",
    "facebook/wav2vec2-base-960h": "Wav2Vec2ForCTC",
    "microsoft/resnet-50": "ResNetForImageClassification",
    "openai/whisper-tiny": "WhisperForConditionalGeneration",
}


@pytest.mark.parametrize("name", MODELS)
def test_a_published_model_loads_into_a_meta_model_and_exports(name, tmp_path):
    kind = getattr(transformers, MODELS[name])
    expected, info = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    with torch.device("meta"):
        model = kind(kind.config_class.from_pretrained(name)).float()
    sk.load(
        f"hf://{name}", model, allow_missing=info["missing_keys"], allow_unexpected=info["unexpected_keys"]
    )
    sk.save(f"hf+file://{tmp_path}", model)
    keys = expected.state_dict().keys() - info["missing_keys"]
    for actual in (model, kind.from_pretrained(tmp_path)):
        assert_same(*({key: each.state_dict()[key] for key in keys} for each in (actual, expected)))
        assert_same(dict(actual.named_buffers()), dict(expected.named_buffers()))
