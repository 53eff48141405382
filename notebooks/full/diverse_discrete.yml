seeds: 10
tune: true
