seeds: 4
variants: [all]
tuning_draws: 16
compiled: true
