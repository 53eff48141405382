seeds: 10
tuning_draws: 16
finalists: 3
compiled: true
