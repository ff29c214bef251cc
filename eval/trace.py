CALL_MARK = "custom_kernel"
