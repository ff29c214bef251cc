"""The eager loop over Python integers, moved to the host by one `.tolist()`."""

from eager_loop import loop_over

from task import input_t, output_t


def custom_kernel(data: input_t) -> output_t:
    return loop_over(data[10].unique().tolist(), data)
