seeds: 10
sizes: [5, 10, 25, 40, 60, 100]
large: 200
tune: true
