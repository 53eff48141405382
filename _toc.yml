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
  - caption: Beyond the papers
    chapters:
      - file: notebooks/reaching_the_floor
      - file: notebooks/decisions
      - file: notebooks/multilabel
      - file: notebooks/taggers_and_routes
      - file: notebooks/diverse_discrete
      - file: notebooks/rules
      - file: notebooks/large_study
      - file: notebooks/own_data
      - file: notebooks/tables_study
      - file: notebooks/inverse
      - file: notebooks/inverse_study
      - file: notebooks/pedestrians
      - file: notebooks/extending
      - file: notebooks/speed
  - caption: Reference
    chapters:
      - file: book/claims
      - file: book/departures
      - file: book/rerun
      - file: book/api
      - file: book/contributing
      - file: book/bibliography
