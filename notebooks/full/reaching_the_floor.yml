seeds: 10
predictors: [descent, Langevin, leapfrog]
ks: [1, 2, 4, 8, 16, 32]
tune: true
