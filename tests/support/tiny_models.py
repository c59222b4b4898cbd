"""Models with random weights, made from configs, and what their own library answers."""

import functools
import json

import tokenizers
import torch
import transformers

from tests.support.models import ROOT

CONTEXT = 96
TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }}\n{% endfor %}<assistant>"
_SPECIAL = ["<unk>", "<s>", "</s>"]
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.4,  # With the usual small weights, attention hardly matters and a wrong mask would not show.
}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 8}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
BATCHED = {
    "gpt2": _SIZES,
    "gpt_neox": _SIZES,
    "gptj": _SIZES | {"rotary_dim": 4},
    "opt": _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.4},
    "falcon": _SIZES,
    "phi": _SIZES,
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 5},
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | _MIXED | {"use_sliding_window": True},
    "gemma2": _GROUPED | _MIXED,
    "gemma3_text": _GROUPED | _MIXED,
    "olmo2": _GROUPED,
}
LONE = {
    "phi3": _SIZES | {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 24},
    "llama4_text": _GROUPED
    | {"floor_scale": 4, "num_local_experts": 2, "intermediate_size_mlp": 48, "no_rope_layers": [1, 0]},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _GROUPED | _LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "initializer_range": 0.4},
}


@functools.cache
def tokenizer_of(kind):
    """`kind` is "bytes" for GPT-2's kind of tokenizer, or "pieces" for SentencePiece's."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    splitters = tokenizers.pre_tokenizers
    trained.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False) if kind == "bytes" else splitters.Metaspace()
    alphabet = splitters.ByteLevel.alphabet() if kind == "bytes" else list("<>\né😀")
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, special_tokens=_SPECIAL, initial_alphabet=alphabet)
    trained.train_from_iterator((ROOT / "LICENSE").read_text().split("\n"), trainer)
    model = json.loads(trained.to_str())["model"]
    made = transformers.GPT2Tokenizer if kind == "bytes" else transformers.LlamaTokenizer
    special = dict(zip(("unk_token", "bos_token", "eos_token"), _SPECIAL, strict=True))
    return made(vocab=model["vocab"], merges=list(map(tuple, model["merges"])), chat_template=TEMPLATE, **special)


def write_decoder(folder, family="llama", tokens="pieces", template=None, **generation):
    """Writes a model's folder, with this generation config, and returns it."""
    tokenizer = tokenizer_of(tokens)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps((BATCHED | LONE)[family])), **ids)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(version := folder / "1")
    tokenizer.save_pretrained(version)
    if template:
        (version / "chat_template.jinja").write_text(template)
    path = version / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"_from_model_config": False} | generation))
    (folder / "config.pbtxt").write_text('backend: "transformers"\n')
    return folder


class Library:
    """The answers of `generate`, called as its own manual shows."""

    def __init__(self, source):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    def __call__(self, prompt, seed=0, **options):
        if isinstance(prompt, str):
            given = self.tokenizer(prompt, return_tensors="pt")
        else:
            given = self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        torch.manual_seed(seed)
        tokens = self.model.generate(
            given.input_ids, attention_mask=given.attention_mask, tokenizer=self.tokenizer, **options
        )
        start, whole = (self.tokenizer.decode(row[0], skip_special_tokens=True) for row in (given.input_ids, tokens))
        return whole[len(start) :]


def write_encoder(folder, dtype=torch.float32, head="BertModel", **config):
    """Writes a plain BERT for 32 tokens."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ":", "query", "passage", *"abcdefgh"]
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}, model_max_length=32).save_pretrained(folder)
    torch.manual_seed(0)
    getattr(transformers, head)(transformers.BertConfig(vocab_size=16, **_SIZES, **config)).to(dtype).save_pretrained(
        folder
    )
    return folder
