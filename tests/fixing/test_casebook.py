"""Every patch of every casebook program is applied with `patch`, and the plain framework confirms the result."""

import sys

import pytest
from support.cases import cases_of
from support.patches import confirm_patches

# These must get one. For the others, which are left to `make test-all`, it is enough that none fails.
MENDED = """
    jax_argmax_loss jax_norm_at_zero jax_pure_callback jax_where_trap paddle_leaf_inplace paddle_std_constant
    pytensor_ifelse_overflow pytensor_zero_grad tf_acos_of_one tf_assign_memory_layer
    tf_custom_gradient_scalar_shape tf_derivative_outside_tape tf_dice_round_fit tf_float16_attention_mask
    tf_forward_mode_behind_stop tf_functional_stop_line tf_inverse_of_singular_covariance
    tf_loss_finished_outside_tape tf_metric_used_as_loss tf_missing_half_kernel tf_nan_only_under_xla
    tf_own_cross_entropy tf_siamese_identical_pair tf_silu_per_channel_beta tf_softmax_single_unit
    tf_std_of_constant_map_fn tf_stop_gradient_wrong_side tf_subclass_skips_layers tf_time_gate_modulo
    tf_v1_integer_cast tf_while_loop_nan_padding tf_zero_initial_weights torch_argmax_loss
    torch_custom_backward_wrong torch_dead_loss_term torch_floor_divide torch_gan_detach torch_inplace_residual
    torch_loss_rewrapped torch_parameter_remade torch_pow_at_zero torch_softmax_single_unit torch_std_of_one
    torch_temperature_not_in_optimizer tf_l2_normalize_without_axis torch_gradients_never_cleared
    torch_embeddings_frozen_on_module torch_kl_div_given_probabilities torch_trainer_never_steps jax_pinn_at_the_origin
"""
FAULTY = [
    pytest.param(path, id=case.id, marks=() if path.stem in MENDED.split() else pytest.mark.slow)
    for framework in ("tf", "torch", "jax", "paddle", "pytensor")
    for case in cases_of(framework)
    for path in case.values
    if '"kind": []' not in path.read_text()
]


@pytest.fixture(autouse=True)
def framework_settings(request):
    if "pytensor" in request.node.name:
        import pytensor

        with pytensor.config.change_flags(cxx="", mode=pytensor.Mode("vm", "fast_run").excluding("fusion", "inplace")):
            yield
    else:
        yield
    if "paddle" in request.node.name:
        sys.modules["paddle"].disable_static()


@pytest.mark.parametrize("path", FAULTY)
def test_patches_mend_the_program(path, tmp_path):
    assert confirm_patches(path, tmp_path) or path.stem not in MENDED.split()
