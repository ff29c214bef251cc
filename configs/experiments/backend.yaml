description: mxmoe's kernels against aiter's.
env: {SUBMISSION_MOE_TABLE: "off"}
arms:
  aiter: {SUBMISSION_MOE_BACKEND: aiter}
  mxmoe: {SUBMISSION_MOE_BACKEND: mxmoe}
