seeds: 5
variants: [all]
tuning_draws: 16
