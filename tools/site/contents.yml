root: README
subtrees:
  - caption: Start
    entries:
      - file: notebooks/00_start_here
      - file: notebooks/scorecard
  - caption: CoRe
    entries:
      - file: notebooks/figure1_method
      - file: notebooks/table1_main
      - file: notebooks/table2_ablation
      - file: notebooks/table3_osgr
      - file: notebooks/table4_similarity
      - file: notebooks/figure2_sequence_size
      - file: notebooks/figure3_few_shot
      - file: notebooks/table6_learning_rates
      - file: notebooks/appendix_a_objective
  - caption: IGATE
    entries:
      - file: notebooks/igate_figure1_method
      - glob: notebooks/igate_table*
      - glob: notebooks/igate_figure[2-9]*
  - caption: Beyond the papers
    entries:
      - glob: notebooks/beyond_*
      - file: notebooks/speed
  - caption: Your own work
    entries:
      - glob: notebooks/your_*
      - file: notebooks/extending
  - caption: The manual
    entries:
      - file: docs/start
      - file: docs/reproducing
      - file: docs/study
      - file: docs/gpus
      - file: docs/your-data
      - file: docs/parts
      - file: docs/python
      - file: docs/extending
      - file: docs/development
      - file: docs/methods
      - file: docs/statistics
      - file: docs/data
      - file: docs/formats
      - file: tools/site/reference
      - file: CHANGELOG
