//! The parameters of ResNet-50: a few large tensors among many small ones.

/// The inner width and the number of bottleneck blocks of each stage.
const STAGES: [(usize, usize); 4] = [(64, 3), (128, 4), (256, 6), (512, 3)];
const CLASSES: usize = 1000;

/// The shape of each parameter tensor, from the input to the output.
pub(super) fn shapes() -> Vec<Vec<usize>> {
    let mut shapes = Vec::new();
    // A convolution's filters, and the scale and shift of its batch norm.
    let mut convolve = |inputs, outputs, side| {
        shapes.extend([vec![outputs, inputs, side, side], vec![outputs], vec![outputs]]);
        outputs
    };
    let mut channels = convolve(3, 64, 7);
    for (inner, blocks) in STAGES {
        for _ in 0..blocks {
            convolve(channels, inner, 1);
            convolve(inner, inner, 3);
            let outputs = convolve(inner, 4 * inner, 1);
            if channels != outputs {
                // The shortcut must change its width too.
                channels = convolve(channels, outputs, 1);
            }
        }
    }
    shapes.extend([vec![CLASSES, channels], vec![CLASSES]]);
    shapes
}

#[cfg(test)]
mod tests {
    #[test]
    fn there_are_161_tensors_of_25_557_032_floats() {
        let shapes = super::shapes();
        let floats: usize = shapes.iter().map(|shape| shape.iter().product::<usize>()).sum();
        assert_eq!((shapes.len(), floats), (161, 25_557_032));
    }
}
