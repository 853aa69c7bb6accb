# shellcheck shell=bash
# One real resume for each library that the default tests leave out, in that library's own suite.
slow=tests/python/slow
published=test_four_ranks_write_what_from_pretrained_opens_and_resume_exactly
"$ROOT/dev" test trainer "$slow/test_killed_trainer.py::test_a_killed_job_ends_as_one_that_never_stopped[module-fsdp2]" \
  "$slow/test_trainer_from_memory.py::test_it_trains_on_while_the_rescue_is_pending[alone-changes0-False]" \
  "$slow/test_trainer_data.py::test_each_sample_comes_once[again and again-shuffled]" \
  "$slow/test_trainer_data.py::test_an_unknown_order_is_refused_within_an_epoch" "$@"
"$ROOT/dev" test trainers "$slow/test_lightning.py::test_model_checkpoint_and_ckpt_path_keep_their_meaning[False-True]" \
  "$slow/test_lightning_from_memory.py::test_it_trains_on_while_the_rescue_is_pending[SingleDeviceStrategy-4-saving1-True]" "$@"
"$ROOT/dev" test sharders "$slow/test_deepspeed.py::test_training_goes_on_as_if_never_stopped[3-bf16]" \
  "$slow/test_megatron.py::test_the_distributed_optimizer_resumes_on_another_number_of_ranks" \
  "$slow/test_megatron_training.py::${published}[qwen2]" "$@"
"$ROOT/dev" test torchtitan "$slow/test_torchtitan.py::${published}[dense]" "$@"
"$ROOT/dev" test jax "$slow/test_jax_jobs.py" "$slow/test_jax.py" "$@"
"$ROOT/dev" test paddle "$slow/test_paddle.py::test_training_goes_on_as_if_never_stopped[folder-AdamW]" "$@"
"$ROOT/dev" test xla "$slow/test_xla.py::test_training_goes_on_as_if_never_stopped[save_async]" "$@"
