"""Tiny random models in the folders that transformers saves."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support.samples import prose

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": 320,  # more than the tokenizer has, as in Qwen
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
}


def chat_tokenizer(template=CHAT_TEMPLATE):
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<s>", "<|turn|>", "<|end|>"],
        show_progress=False,
    )
    inner.train_from_iterator([prose(200)], trainer)
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="<|end|>", chat_template=template
    )


def save_pretrained(folder, family="llama", shard="1GB", dtype=torch.float32, **settings):
    """Returns the model in fp32. Every weight is random, the norms' and the biases too."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | settings))
    for weight in model.parameters():
        weight.data = (weight.data + 0.2 * torch.randn_like(weight)).to(dtype)
    model.generation_config.eos_token_id = 2
    model.save_pretrained(folder, max_shard_size=shard)
    chat_tokenizer().save_pretrained(folder)
    return model.float().eval()


@torch.no_grad()
def their_losses(model, ids):
    ids = torch.as_tensor(ids)
    return torch.nn.functional.cross_entropy(
        model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
    )


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
