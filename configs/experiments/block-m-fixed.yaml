description: Each sort block on every shape, with aiter's tuned rows set aside so that the kernels follow the block.
env: {SUBMISSION_MOE_BACKEND: aiter, SUBMISSION_MOE_TABLE: "off", AITER_BYPASS_TUNE_CONFIG: 1}
arms:
  block-32: {SUBMISSION_MOE_BLOCK_M: 32}
  block-64: {SUBMISSION_MOE_BLOCK_M: 64}
  block-128: {SUBMISSION_MOE_BLOCK_M: 128}
