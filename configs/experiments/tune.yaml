description: Every setting that a table can hold for one shape. Run it with --save submission.table.json.
env: {SUBMISSION_MOE_TABLE: "off"}
# An arm that fails on a shape is not saved for it. Blocks 64 and 128 refuse B1 to B3, where aiter has tuned 32-row tiles.
arms:
  aiter: {SUBMISSION_MOE_BACKEND: aiter, SUBMISSION_MOE_BLOCK_M: aiter}
  block-32: {SUBMISSION_MOE_BACKEND: aiter, SUBMISSION_MOE_BLOCK_M: 32}
  block-64: {SUBMISSION_MOE_BACKEND: aiter, SUBMISSION_MOE_BLOCK_M: 64}
  block-128: {SUBMISSION_MOE_BACKEND: aiter, SUBMISSION_MOE_BLOCK_M: 128}
  one-stage: {SUBMISSION_MOE_BACKEND: aiter, SUBMISSION_MOE_ENABLE_1STAGE_OVERRIDE: 1}
  mxmoe: {SUBMISSION_MOE_BACKEND: mxmoe}
