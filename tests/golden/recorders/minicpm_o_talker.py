"""MiniCPM-o's talker in its three modes: the likeliest code at each step, and its probability."""

from unittest import mock

import torch
from MiniCPMO45.modeling_minicpmo import gen_logits
from MiniCPMO45.utils import TTSSamplingParams, TTSStreamingGenerator

from tests.golden.recorders.minicpm_o_model import load_model, make_duplex

_EOS = torch.tensor([6561])
_SAMPLING = TTSSamplingParams()
_GROUP_TOKENS = 10
_UNIT_STEPS = 26  # The last sample is dropped, which leaves a second of codes.


def record(checkpoint, streamed_answers, whole_answers, turns):
    duplex = make_duplex(load_model(checkpoint))
    cases = [(name, _speak_streamed, answer) for name, answer in streamed_answers.items()]
    cases += [(name, _speak_whole, answer) for name, answer in whole_answers.items()]
    results, probabilities = {}, []

    def take_likeliest(scores, num_samples):
        probabilities.append(scores.max())
        return scores.argmax(-1, keepdim=True)

    for name, speak, text in [*cases, ("call", _speak_duplex, turns)]:
        probabilities.clear()
        with mock.patch.object(torch, "multinomial", take_likeliest):
            codes = [part.flatten() for part in speak(duplex, text)]
        results[f"{name}.codes"] = torch.cat(codes).short()
        results[f"{name}.chances"] = torch.stack(probabilities)
        if speak is _speak_duplex:
            results[f"{name}.lengths"] = torch.tensor([len(unit) for unit in codes]).short()
    return results


def _embed_text(duplex, tokens, states):
    """[1, tokens + 1, width]: the talker's input for the thinker's tokens, and then for audio_bos."""
    return duplex._convert_results_to_tts_input(list(zip(tokens, states[:, None, None], strict=True)))


def _speak_streamed(duplex, answer):
    warpers, processors = gen_logits(6562, _SAMPLING.top_p, _SAMPLING.top_k, _SAMPLING.repetition_penalty)
    generator = TTSStreamingGenerator(
        duplex.model.tts, _SAMPLING.temperature, _EOS, logits_processors=processors, logits_warpers=warpers
    )
    groups = _embed_text(duplex, **answer)[:, :-1].split(_GROUP_TOKENS, 1)
    for group in groups:
        list(generator.generate_with_buffer(group, text_finished=group is groups[-1]))
    return generator.all_generated_tokens


def _speak_whole(duplex, answer):
    talker, text = duplex.model.tts, _embed_text(duplex, **answer)
    text_eos = talker.emb_text(torch.tensor([[talker.config.text_eos_token_id]]))
    return [talker.generate(torch.cat([text[:, :-1], text_eos, text[:, -1:]], 1), _EOS, show_tqdm=False).new_ids]


def _speak_duplex(duplex, turns):
    """The upstream loop stops a turn's last unit after a second too. omnirt lets it run to EOS, and so does this."""
    codes = []
    for units in turns:
        cache, position = None, 0
        for unit in units:
            text, is_first, is_last = _embed_text(duplex, **unit), unit is units[0], unit is units[-1]
            unit_codes, cache = duplex.model.tts.generate_chunk(
                text,
                duplex.tts_temperature,
                duplex.tts_repetition_penalty,
                _EOS,
                max_new_token=2048 if is_last else _UNIT_STEPS,
                min_new_tokens=0 if is_first or is_last else _UNIT_STEPS,
                past_key_values=cache,
                text_start_pos=position,
            )
            position += text.shape[1] + unit_codes.shape[1]
            codes.append(unit_codes)
    return codes
