"""Text processing that needs no model weights.

- Into a model: `chat_template` renders a conversation, `prompt_tokenizer` encodes it, `grammar` constrains the answer.
- Out of a model: `output_processor` turns sampled tokens into text, reasoning and tool calls.
- For speech: `segmenter` finds sentence boundaries, `speech_cleanup` removes markup, `normalizer` spells out numbers.
"""
