"""A tiny chat model whose vocabulary has the tags of a reasoning model."""

from transformers import AutoTokenizer

from omnirt.models.causal_lm.tiny import write_decoder
from omnirt.pipelines.builder import ModelSources, build_pipeline

TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)
ALWAYS_OPEN = TURNS + "{{ '<think>\n' }}"


def write_reasoner(folder, template):
    tokenizer = AutoTokenizer.from_pretrained(write_decoder(folder, vocab_size=272))
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return build_pipeline(ModelSources(str(folder))).stages[0]
