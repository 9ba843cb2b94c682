task: graftwork_continue
dataset_path: json
dataset_kwargs:
  data_files: {test: questions.jsonl}
test_split: test
output_type: generate_until
doc_to_text: question
doc_to_target: " {{choices[answer]}}"
generation_kwargs: {until: [".", ",", "\n"], max_gen_toks: 8, do_sample: false, temperature: 0}
metric_list:
  - metric: exact_match
