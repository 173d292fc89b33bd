# Qwen3-Omni-30B-A3B in bfloat16. This is its default deploy file.
#   cpu:  96 GiB of memory
#   cuda: one GPU of 80 GB, such as an H100 or A100
#   npu:  two NPUs of 64 GB, such as an Atlas A2's
limits:
  video_fps: 2
  max_video_frames: 64
duplex_session:
  max_sessions: 8
stages:
  - stage_id: 0 # thinker
    max_num_seqs: 16
  - stage_id: 1 # talker
    max_num_seqs: 16
  - stage_id: 2 # code2wav
    max_num_seqs: 16
platforms:
  cuda:
    stages:
      - {stage_id: 0, max_num_batched_tokens: 2048, max_model_len: 16384}
      - {stage_id: 1, max_num_batched_tokens: 2048, max_model_len: 16384}
  npu:
    stages:
      - {stage_id: 0, max_num_batched_tokens: 2048, tensor_parallel_size: 2, devices: "0,1"}
      - {stage_id: 1, max_num_batched_tokens: 2048, devices: "1"}
      - {stage_id: 2, devices: "1"}
