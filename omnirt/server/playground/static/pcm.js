// Audio on the wire: base64 of 16-bit little-endian mono samples.

export const RATE = 24000;

export function encode(samples) {
  const view = new DataView(new ArrayBuffer(2 * samples.length));
  samples.forEach((sample, i) => view.setInt16(2 * i, Math.round(32767 * Math.max(-1, Math.min(1, sample))), true));
  return btoa(Array.from(new Uint8Array(view.buffer), (byte) => String.fromCharCode(byte)).join(""));
}

export function decode(base64) {
  const bytes = atob(base64);
  const samples = new Float32Array(bytes.length >> 1);
  for (let i = 0; i < samples.length; i++) {
    samples[i] = (((bytes.charCodeAt(2 * i + 1) << 24) >> 16) | bytes.charCodeAt(2 * i)) / 32768;
  }
  return samples;
}
