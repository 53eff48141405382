seeds: 5
study: true
