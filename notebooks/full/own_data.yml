seeds: 3
benchmark: [all]
rival: true
