# The DeepSeek-R1 shapes, seeds and time limits of GPU MODE's amd-moe-mxfp4.
ranking_by: geom
test_timeout: 540
benchmark_timeout: 540
ranked_timeout: 840

tests:
  - {dhidden: 4096, dexpert: 1024, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 1, bs: 8, seed: 9371}
  - {dhidden: 7168, dexpert: 2048, nroutedexperts: 32, nexpertspertoken: 8, nsharedexperts: 1, bs: 32, seed: 2291}
  - {dhidden: 4096, dexpert: 1536, nroutedexperts: 64, nexpertspertoken: 6, nsharedexperts: 1, bs: 128, seed: 81934}

benchmarks:
  - {dhidden: 7168, dexpert: 256, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 1, bs: 16, seed: 9371}
  - {dhidden: 7168, dexpert: 256, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 1, bs: 128, seed: 2291}
  - {dhidden: 7168, dexpert: 256, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 1, bs: 512, seed: 81934}
  - {dhidden: 7168, dexpert: 512, nroutedexperts: 32, nexpertspertoken: 8, nsharedexperts: 1, bs: 16, seed: 2291}
  - {dhidden: 7168, dexpert: 512, nroutedexperts: 32, nexpertspertoken: 8, nsharedexperts: 1, bs: 128, seed: 81934}
  - {dhidden: 7168, dexpert: 512, nroutedexperts: 32, nexpertspertoken: 8, nsharedexperts: 1, bs: 512, seed: 81934}
  - {dhidden: 7168, dexpert: 2048, nroutedexperts: 32, nexpertspertoken: 8, nsharedexperts: 1, bs: 512, seed: 81934}
