# The contest's kind of layer, small enough for two CPU cores. T3's sizes need padding.
ranking_by: geom
test_timeout: 180
benchmark_timeout: 180
ranked_timeout: 180

tests:
  - {dhidden: 1024, dexpert: 256, nroutedexperts: 64, nexpertspertoken: 8, nsharedexperts: 1, bs: 8, seed: 9371}
  - {dhidden: 1536, dexpert: 512, nroutedexperts: 32, nexpertspertoken: 8, nsharedexperts: 1, bs: 32, seed: 2291}
  - {dhidden: 1056, dexpert: 288, nroutedexperts: 32, nexpertspertoken: 6, nsharedexperts: 1, bs: 77, seed: 81934}

benchmarks:
  - {dhidden: 1024, dexpert: 256, nroutedexperts: 32, nexpertspertoken: 8, nsharedexperts: 1, bs: 1, seed: 9371}
  - {dhidden: 1024, dexpert: 256, nroutedexperts: 32, nexpertspertoken: 8, nsharedexperts: 1, bs: 16, seed: 2291}
  - {dhidden: 1024, dexpert: 256, nroutedexperts: 32, nexpertspertoken: 8, nsharedexperts: 1, bs: 128, seed: 81934}
  - {dhidden: 1024, dexpert: 512, nroutedexperts: 32, nexpertspertoken: 4, nsharedexperts: 1, bs: 32, seed: 81934}
