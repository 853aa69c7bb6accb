# shellcheck shell=bash
# Trainer jobs that are killed under DDP and FSDP2, or resume with another batch; and a tp_plan.
use_package
pytest_on tests/python/slow/test_{killed_trainer,awkward_trainers,trainer_data,trainer_from_memory,tp_plans}.py -- "$@"
