"""What the formats of plain TensorFlow ops share."""
