description: The block_M heuristics against aiter's own choice. Shapes with a tuned row keep its tile in every arm.
env: {SUBMISSION_MOE_BACKEND: aiter, SUBMISSION_MOE_TABLE: "off"}
arms:
  aiter: {SUBMISSION_MOE_BLOCK_M: aiter}
  occupancy: {SUBMISSION_MOE_BLOCK_M: occupancy}
  tokens: {SUBMISSION_MOE_BLOCK_M: tokens}
