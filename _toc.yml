format: jb-book
root: book/intro
parts:
  - caption: First steps
    chapters:
      - file: notebooks/getting_started
  - caption: Randomized SPENs
    chapters:
      - file: notebooks/problem
      - file: notebooks/figure1
      - file: notebooks/figure2
      - file: notebooks/table1
      - file: notebooks/other_claims
  - caption: Direct loss with learned noise
    chapters:
      - file: notebooks/theory
      - file: notebooks/sorting
      - file: notebooks/knn
      - file: notebooks/learned_noise
  - caption: Methods to learn
    chapters:
      - file: notebooks/reaching_the_floor
      - file: notebooks/rules
      - file: notebooks/decisions
      - file: notebooks/multilabel
      - file: notebooks/diverse_discrete
  - caption: Guides to use
    chapters:
      - file: notebooks/own_data
      - file: notebooks/inverse
      - file: notebooks/taggers_and_routes
      - file: notebooks/extending
  - caption: Comparisons to check
    chapters:
      - file: notebooks/large_study
      - file: notebooks/tables_study
      - file: notebooks/inverse_study
      - file: notebooks/pedestrians
      - file: notebooks/speed
  - caption: Reference
    chapters:
      - file: book/claims
      - file: book/departures
      - file: book/rerun
      - file: book/api
      - file: book/contributing
      - file: book/bibliography
