description: aiter's own variables that keep its arithmetic. They hold for a whole process, so no table can set them.
env: {SUBMISSION_MOE_BACKEND: aiter, SUBMISSION_MOE_TABLE: "off", SUBMISSION_MOE_BLOCK_M: aiter}
arms:
  default: {}
  opus-sort: {AITER_USE_OPUS_MOE_SORTING: 1}
  no-tuned-rows: {AITER_BYPASS_TUNE_CONFIG: 1}
