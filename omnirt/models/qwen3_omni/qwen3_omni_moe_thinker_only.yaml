# Qwen3-Omni-30B-A3B without a talker, in bfloat16. This is its default deploy file.
limits:
  video_fps: 2
  max_video_frames: 64
duplex_session:
  max_sessions: 8
stages:
  - stage_id: 0 # thinker
    max_num_seqs: 16
platforms:
  cuda:
    stages:
      - {stage_id: 0, max_num_batched_tokens: 2048, max_model_len: 16384}
  npu:
    stages:
      - {stage_id: 0, max_num_batched_tokens: 2048, tensor_parallel_size: 2, devices: "0,1"}
