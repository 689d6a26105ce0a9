"""A use of each layer, for the tests of the modes and for the comparison with PyTorch."""

SIGNAL, IMAGE = (4, 7), (4, 6, 8)

ACTIVATIONS = """
    ReLU(True) ReLU6() LeakyReLU(0.2,True) PReLU() PReLU(4) ELU(0.5) SELU(True) GELU() GELU('tanh')
    SiLU(True) Mish() Softplus(2,3) GLU(1) Hardtanh(-2,3,True) Hardsigmoid() Hardswish() Tanh()
    Sigmoid() LogSigmoid() Softsign() Softmax(1) LogSoftmax(-1) CELU(0.5)
"""
ON_SIGNALS = """
    Identity() Linear(7,2) Flatten() Unflatten(1,(2,-1)) Conv1d(4,6,3,2,1,groups=2)
    Conv1d(4,2,4,padding='same') Conv1d(4,2,3,1,2,padding_mode='circular')
    ConvTranspose1d(4,6,3,2,1,1,2) MaxPool1d(3,2,1,ceil_mode=True) AvgPool1d(3,2,1,True,False)
    AdaptiveAvgPool1d(3) AdaptiveMaxPool1d(3) Upsample(10,mode='linear',align_corners=True)
    ZeroPad1d(2) ConstantPad1d((1,-2),0.5) ReflectionPad1d(3) ReplicationPad1d((0,9))
    CircularPad1d(2) BatchNorm1d(4,momentum=None) InstanceNorm1d(4)
    InstanceNorm1d(4,0.1,0.3,True,True) LayerNorm(7) LayerNorm([4,7],0.1,bias=False)
    LayerNorm(7,elementwise_affine=False) RMSNorm(7)
"""
ON_IMAGES = """
    Conv2d(4,2,3,2,1,2,2,False,'reflect') Conv2d(4,2,(2,3),padding='same',padding_mode='replicate')
    ConvTranspose2d(4,2,4,2,1) ConvTranspose2d(4,4,(2,3),(1,2),0,(0,1),4,False,2) MaxPool2d(2)
    AvgPool2d(2) AvgPool2d(3,2,1,divisor_override=2) AdaptiveAvgPool2d(1)
    AdaptiveAvgPool2d((None,3)) AdaptiveMaxPool2d(1) AdaptiveMaxPool2d((4,3))
    Upsample(scale_factor=2) Upsample(None,1.5,'bilinear') Upsample((7,5),None,'bicubic')
    PixelShuffle(2) PixelUnshuffle(2) Unfold(3,1,1,2) ZeroPad2d((1,0,2,3)) ConstantPad2d(1,2.0)
    ReflectionPad2d(2) ReplicationPad2d(1) CircularPad2d((1,2,3,0)) BatchNorm2d(4)
    BatchNorm2d(4,bias=False,track_running_stats=False) GroupNorm(2,4) GroupNorm(1,4,affine=False)
    InstanceNorm2d(4,affine=True) InstanceNorm2d(4,track_running_stats=True)
    UpsamplingNearest2d(scale_factor=2) UpsamplingBilinear2d((7,5))
"""

# With the shape of one sample.
MODULES = dict.fromkeys((ACTIVATIONS + ON_SIGNALS).split(), SIGNAL)
MODULES |= dict.fromkeys(ON_IMAGES.split(), IMAGE)
DROPOUTS = {
    "Dropout(0.3)": SIGNAL,
    "Dropout1d(0.3)": SIGNAL,
    "Dropout2d(0.3, True)": IMAGE,
    "AlphaDropout(0.3)": SIGNAL,
}

# With their arguments, from the (N, 4) tensors x and y. The tensor w holds 4 weights.
LOSSES = {
    "CrossEntropyLoss(w, ignore_index=1, label_smoothing=0.1)": "x, y.argmax(1)",
    "CrossEntropyLoss(w, label_smoothing=0.1)": "x, y.softmax(1)",
    "NLLLoss(w)": "x, y.argmax(1)",
    "MSELoss()": "x, y",
    "L1Loss()": "x, y",
    "SmoothL1Loss(beta=2)": "x, y",
    "HuberLoss(delta=2)": "x, y",
    "KLDivLoss()": "x.log_softmax(1), y.softmax(1)",
    "KLDivLoss(log_target=True)": "x, y",
    "BCELoss(w)": "x.sigmoid(), y.sigmoid()",
    "BCEWithLogitsLoss(w, pos_weight=w * 2)": "x, y.sigmoid()",
    "MarginRankingLoss(0.5)": "x, y, (x + y).detach().sign()",
    "CosineEmbeddingLoss(0.1)": "x, y, x[:, 0].detach().sign()",
    "TripletMarginLoss(2.0, 1.0)": "x, y, x * y",
    "CosineSimilarity(-1)": "x, y",
    "PairwiseDistance(3.0, keepdim=True)": "x, y",
}
