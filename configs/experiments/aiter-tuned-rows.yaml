description: The rows that aiter's tuner wrote to tuned_fmoe.csv in the current folder, against those that aiter ships.
env: {SUBMISSION_MOE_BACKEND: aiter, SUBMISSION_MOE_TABLE: "off"}
arms:
  shipped: {}
  tuned-here: {AITER_CONFIG_FMOE: tuned_fmoe.csv}
