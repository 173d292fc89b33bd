stages:
  - {stage_id: 0, max_num_seqs: 3}
