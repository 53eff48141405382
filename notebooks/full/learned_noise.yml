seeds: 20
tune: true
