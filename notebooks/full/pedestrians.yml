seeds: 3
scenes: [forks, eth, hotel, univ, zara1, zara2]
