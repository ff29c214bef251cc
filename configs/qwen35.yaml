# Qwen3.5's routed experts, whole (width 512) and split four ways (width 128), from decode to prefill.
ranking_by: geom
test_timeout: 540
benchmark_timeout: 540
ranked_timeout: 840

tests:
  - {dhidden: 2048, dexpert: 128, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 0, bs: 1, seed: 9371}
  - {dhidden: 2048, dexpert: 128, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 0, bs: 32, seed: 2291}
  - {dhidden: 2048, dexpert: 512, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 0, bs: 200, seed: 81934}

benchmarks:
  - {dhidden: 2048, dexpert: 128, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 0, bs: 1, seed: 9371}
  - {dhidden: 2048, dexpert: 128, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 0, bs: 32, seed: 2291}
  - {dhidden: 2048, dexpert: 128, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 0, bs: 512, seed: 81934}
  - {dhidden: 2048, dexpert: 128, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 0, bs: 4096, seed: 81934}
  - {dhidden: 2048, dexpert: 512, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 0, bs: 1, seed: 9371}
  - {dhidden: 2048, dexpert: 512, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 0, bs: 32, seed: 2291}
  - {dhidden: 2048, dexpert: 512, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 0, bs: 512, seed: 81934}
  - {dhidden: 2048, dexpert: 512, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 0, bs: 4096, seed: 81934}
