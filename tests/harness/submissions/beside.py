from mxmoe.shuffle import unshuffle_codes, unshuffle_scales


def unshuffled(data):
    return data[0], *map(unshuffle_codes, data[5:7]), *map(unshuffle_scales, data[7:9]), *data[5:]
