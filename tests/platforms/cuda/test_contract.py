from omnirt.testing.contract import Contract


class TestContract(Contract):
    pass
