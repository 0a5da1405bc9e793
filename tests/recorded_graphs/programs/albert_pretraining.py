"""albert-tensorflow's run_pretraining, which reads these flags and does not define them."""

import tensorflow as tf
from albert import run_pretraining

DEFAULTS = dict(
    albert_config_file="",
    input_file="",
    output_dir="",
    init_checkpoint="",
    export_dir="",
    do_train=False,
    do_eval=False,
    max_seq_length=512,
    max_predictions_per_seq=20,
    masked_lm_budget=0.0,
    train_batch_size=32,
    eval_batch_size=8,
    optimizer="lamb",
    learning_rate=1e-3,
    poly_power=1.0,
    num_train_steps=1000,
    num_warmup_steps=100,
    start_warmup_step=0,
    save_checkpoints_steps=1000,
    iterations_per_loop=1000,
    max_eval_steps=10,
    use_tpu=False,
    tpu_name="",
    tpu_zone="",
    gcp_project="",
    master="",
    num_tpu_cores=8,
)
DEFINE = {
    str: tf.flags.DEFINE_string,
    bool: tf.flags.DEFINE_bool,
    int: tf.flags.DEFINE_integer,
    float: tf.flags.DEFINE_float,
}

for name, default in DEFAULTS.items():
    DEFINE[type(default)](name, default, name)
tf.app.run(run_pretraining.main)
