"""The eager loop over 0-d device tensors: every use of one as an index makes the host wait for the device."""

from eager_loop import loop_over

from task import input_t, output_t


def custom_kernel(data: input_t) -> output_t:
    return loop_over(data[10].unique(), data)
