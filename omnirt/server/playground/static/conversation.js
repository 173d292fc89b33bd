// The turns of one session: what each event means for the transcript and the speaker, and how a reply is interrupted.

import { explain } from "./labels.js";
import { RATE, decode, encode } from "./pcm.js";
import { addReply, addUserTurn } from "./transcript.js";

export class Conversation {
  #send;
  #speaker;
  #onChange;
  #onError;
  #spokenTurns = new Map(); // By item id, until they are transcribed.
  #cutReplies = new Map(); // By item id, until the server says where it cut them.
  #reply = null;
  #requested = false;
  #hearing = false;
  #transcribed = true;

  constructor({ send, speaker, onChange, onError }) {
    this.#send = send;
    this.#speaker = speaker;
    this.#onChange = onChange;
    this.#onError = onError;
  }

  /** "hearing", "speaking", "thinking" or null. */
  get activity() {
    if (this.#hearing) return "hearing";
    if (this.#speaker.playing) return "speaking";
    return this.#answering ? "thinking" : null;
  }

  get #answering() {
    return this.#requested || (this.#reply?.active && !this.#reply.stopped);
  }

  /** With no voice, replies come as text alone. */
  useVoice(voice) {
    const session = { type: "realtime", output_modalities: [voice ? "audio" : "text"] };
    if (voice) session.audio = { output: { voice } };
    this.#send("session.update", { session });
  }

  hear(samples) {
    this.#send("input_audio_buffer.append", { audio: encode(samples) });
  }

  /** The server ends a turn when it hears silence, which a closed microphone does not send. */
  hearSilence() {
    this.hear(new Float32Array(RATE));
  }

  /** Adds to the conversation without asking for a reply. */
  add(text, picture) {
    const content = [];
    if (picture) content.push({ type: "input_image", image_url: picture });
    if (text) content.push({ type: "input_text", text });
    this.#send("conversation.item.create", { item: { type: "message", role: "user", content } });
    addUserTurn("You", picture).settle(text);
  }

  ask(text, picture) {
    this.interrupt();
    this.add(text, picture);
    this.#send("response.create");
    this.#requested = true;
    this.#onChange();
  }

  interrupt() {
    if (this.#answering) this.#send("response.cancel");
    this.#requested = false;
    this.#cutReply();
    this.#onChange();
  }

  close() {
    this.#cutReply();
    for (const turn of this.#spokenTurns.values()) turn.settle("", "The session ended before this was transcribed.");
  }

  /** Stops playback, and truncates the reply on the server to what was played. */
  #cutReply() {
    const reply = this.#reply;
    if (!reply || reply.stopped || !(reply.active || this.#speaker.playing)) return;
    reply.stopped = true;
    reply.view.interrupt();
    if (!this.#speaker.playing) return;
    const playback = this.#speaker.stop();
    reply.view.showPlayback(playback);
    this.#cutReplies.set(reply.itemId, reply.view);
    const item = { item_id: reply.itemId };
    this.#send("conversation.item.truncate", { ...item, content_index: 0, audio_end_ms: playback.playedMs });
    this.#send("conversation.item.retrieve", item);
  }

  receive(event) {
    const reply = this.#reply;
    const wanted = reply && !reply.stopped && reply.id === event.response_id;
    switch (event.type) {
      case "session.updated":
        this.#transcribed = Boolean(event.session.audio.input.transcription);
        break;
      case "input_audio_buffer.speech_started":
        this.#hearing = true;
        this.#cutReply(); // The server cancels the response itself.
        this.#spokenTurns.set(event.item_id, addUserTurn("You said"));
        break;
      case "input_audio_buffer.speech_stopped":
        this.#hearing = false;
        if (!this.#transcribed) take(this.#spokenTurns, event.item_id)?.settle("", "The model hears this as sound.");
        break;
      case "conversation.item.input_audio_transcription.delta":
        this.#spokenTurns.get(event.item_id)?.append(event.delta);
        break;
      case "conversation.item.input_audio_transcription.completed": {
        const words = event.transcript.trim();
        take(this.#spokenTurns, event.item_id)?.settle(words, words ? "" : "No words were heard.");
        break;
      }
      case "conversation.item.input_audio_transcription.failed":
        take(this.#spokenTurns, event.item_id)?.fail(explain(event.error.message));
        break;
      case "response.created":
        this.#cutReply();
        this.#requested = false;
        this.#reply = { id: event.response.id, view: addReply(), itemId: null, active: true, stopped: false };
        break;
      case "response.output_text.delta":
      case "response.output_audio_transcript.delta":
        if (wanted) reply.view.append(event.delta);
        break;
      case "response.output_audio.delta":
        if (wanted) this.#play(reply, event);
        break;
      case "response.done":
        if (reply?.id === event.response.id) this.#finish(reply, event.response);
        break;
      case "conversation.item.retrieved":
        take(this.#cutReplies, event.item.id)?.keep(event.item.content[0]?.transcript ?? "");
        break;
      case "error":
        // A cancel can cross the end of its response on the way.
        if (event.error.code === "response_cancel_not_active") break;
        this.#requested = false;
        this.#onError(explain(event.error.message));
        break;
    }
    this.#onChange();
  }

  #play(reply, event) {
    if (!reply.itemId) {
      reply.itemId = event.item_id;
      this.#speaker.begin((playback) => {
        reply.view.showPlayback(playback);
        this.#onChange();
      });
    }
    this.#speaker.append(decode(event.delta));
  }

  #finish(reply, { status, status_details: details, output, timings }) {
    if (status === "cancelled") this.#cutReply();
    reply.active = false;
    // Words that were written but never spoken.
    if (status === "cancelled" && !reply.itemId && output[0]?.content?.[0].transcript === "") reply.view.keep("");
    if (this.#speaker.playing) this.#speaker.finish();
    if (timings?.length && status !== "failed" && (status !== "cancelled" || reply.itemId)) {
      reply.view.showTimings(timings, reply.itemId ? "sound" : "word");
    }
    const cause = details?.error?.message ?? "the reply failed; see the server's log";
    if (status === "failed") reply.view.fail(explain(cause));
    else if (!reply.stopped) reply.view.finish(status === "incomplete" ? "The reply reached its length limit." : "");
  }
}

function take(map, key) {
  const value = map.get(key);
  map.delete(key);
  return value;
}
