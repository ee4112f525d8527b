"""Tiny Hugging Face models from their configs, with data and a recipe for them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

VOCABULARY, PADDING, SAMPLES = 24, 0, 22
WORDS = ["<pad>", "<unk>", "</s>", "<mask>", *"abcdefghijklmnopqrsé"]

_SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
_TEXT = _SIZES | {"vocab_size": VOCABULARY, "num_hidden_layers": 3, "pad_token_id": PADDING}
_QUIET = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

# The task, the class and the config of each. All keep the default of use_cache.
MODELS = {
    "llama": ("causal-lm", "LlamaForCausalLM", _TEXT | {"tie_word_embeddings": True}),
    "gpt2": (
        "causal-lm",
        "GPT2LMHeadModel",
        {"vocab_size": VOCABULARY, "n_embd": 8, "n_layer": 3, "n_head": 2, "n_positions": 24}
        | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    ),
    "bert": (
        "sequence-classification",
        "BertForSequenceClassification",
        _TEXT | _QUIET | {"num_labels": 3},
    ),
    "masked": ("masked-lm", "BertForMaskedLM", _TEXT | _QUIET),
    "t5": (
        "seq2seq-lm",
        "T5ForConditionalGeneration",
        {"vocab_size": VOCABULARY, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2}
        | {"num_heads": 2, "dropout_rate": 0.0, "decoder_start_token_id": PADDING},
    ),
    "vit": (
        "image-classification",
        "ViTForImageClassification",
        _SIZES | {"num_hidden_layers": 3, "image_size": 8, "patch_size": 4, "num_labels": 3},
    ),
    "experts": (
        "causal-lm",
        "MixtralForCausalLM",
        _TEXT | {"num_key_value_heads": 1, "num_local_experts": 3},
    ),
    "layer-drop": (
        "causal-lm",
        "OPTForCausalLM",
        _TEXT | {"ffn_dim": 12, "word_embed_proj_dim": 8, "dropout": 0.0, "layerdrop": 0.4},
    ),
}


def save(name, folder, **config):
    """Writes a model and a tokenizer, as the hub has them."""
    import tokenizers

    _, kind, keys = MODELS[name]
    torch.manual_seed(1)
    model = getattr(transformers, kind)
    model(model.config_class(**keys | config)).save_pretrained(folder, max_shard_size=2000)
    numbers = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "unk_token", "eos_token", "mask_token"), WORDS, strict=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


def load(name, folder):
    return getattr(transformers, MODELS[name][1]).from_pretrained(folder)


def sentences():
    draws = torch.Generator().manual_seed(0)
    lengths = torch.randint(2, 20, (SAMPLES,), generator=draws).tolist()
    return [torch.randint(4, VOCABULARY, (length,), generator=draws) for length in lengths]


def data():
    return sentences(), sentences()[:7]


def _padded(rows, value=PADDING):
    return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=value)


def _tokens(rows):
    return {"input_ids": _padded(rows), "attention_mask": (_padded(rows) != PADDING).long()}


def causal_lm(rows):
    return _tokens(rows) | {"labels": _padded(rows, -100)}


def masked_lm(rows):
    return _tokens(rows) | {"labels": _padded(rows, -100).where(_padded(rows) % 3 > 0, -100)}


def seq2seq_lm(rows):
    return _tokens(rows) | {"labels": _padded((row.flip(0)[::2] for row in rows), -100)}


def sequence_classification(rows):
    return _tokens(rows) | {"labels": torch.tensor([row[0] % 3 for row in rows])}


def image_classification(rows):
    pixels = [(torch.arange(192.0).double() * row.sum()).sin().view(3, 8, 8) for row in rows]
    return {"pixel_values": torch.stack(pixels), "labels": sequence_classification(rows)["labels"]}


def optimizer(named):
    groups = [
        {"params": [each for _, each in named if each.ndim > 1], "weight_decay": 0.1},
        {"params": [each for _, each in named if each.ndim <= 1], "weight_decay": 0, "lr": 0.02},
    ]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-3)


def scheduler(optimizer):
    return transformers.get_cosine_schedule_with_warmup(optimizer, 2, 12)


HEARD = []


def callback(figures):
    HEARD.append(figures)


def next_token_accuracy(output, labels):
    right = output.logits[:, :-1].argmax(-1) == labels[:, 1:]
    return right.sum(), (labels[:, 1:] != -100).sum()


def with_a_closure(named):
    return torch.optim.LBFGS([each for _, each in named])


def by_position(named):
    groups = [{"params": each, "lr": 0.1 / number} for number, (_, each) in enumerate(named, 1)]
    return torch.optim.SGD(groups)


def on_plateau(optimizer):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)


def texts():
    return [" ".join(WORDS[token] for token in row) for row in sentences()]


def table():
    import datasets

    labels = [int(row[0]) % 3 for row in sentences()]
    return datasets.Dataset.from_dict({"text": texts(), "label": labels})


def causal_lm_of_texts(rows):
    return causal_lm([torch.tensor([*map(WORDS.index, row["text"].split())]) for row in rows])
