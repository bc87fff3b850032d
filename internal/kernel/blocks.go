package kernel

import (
	"encoding/binary"
	"math"
)

// The block encodings hold float32 values as 8-bit or 4-bit codes. Each block is a little-endian float32 scale and
// then 128 codes, and an element stands for code·scale. An 8-bit code is a signed byte. 4-bit codes are stored plus 8,
// with element j in the low half of byte j, and element 64 + j in the high half. The last block is filled with zeros.
//
// A scale has 16 significant bits and is never tiny, so code·scale is exact and normal. Platforms that fuse
// multiply-adds or flush subnormal numbers therefore decode the same bits.
const (
	// BlockElements is the number of elements that share a scale.
	BlockElements = 128

	scaleBytes    = 4
	scaleMask     = 0xffffff00
	smallestScale = 0x1p-100
)

type block = [BlockElements]float32

var zeroBlock block

// BlockBytes returns the size of one block of codes with 8 or 4 bits.
func BlockBytes(bits int) int { return scaleBytes + BlockElements*bits/8 }

// Quantize encodes src. A block that holds a NaN or an infinity decodes as NaN throughout.
func Quantize(blocks []byte, src []float32, bits int) {
	var padded block
	for at := 0; at < len(src); at += BlockElements {
		encodeBlock(blockAt(blocks, at, bits), whole(src[at:], &padded), &zeroBlock, bits)
	}
}

// Dequantize decodes the first len(dst) elements of blocks.
func Dequantize(dst []float32, blocks []byte, bits int) {
	for at := 0; at < len(dst); at += BlockElements {
		decodeBlock(dst[at:], &zeroBlock, blockAt(blocks, at, bits), bits)
	}
}

// AddDequantized sets dst to base plus the elements of blocks. dst may be base.
func AddDequantized(dst, base []float32, blocks []byte, bits int) {
	var padded block
	for at := 0; at < len(dst); at += BlockElements {
		decodeBlock(dst[at:], whole(base[at:len(dst)], &padded), blockAt(blocks, at, bits), bits)
	}
}

// Follow moves base towards target by an encoded difference, and writes the result to dst, which may be base. The
// difference goes to blocks, unless that is nil. What rounding leaves out stays in the next difference, so the error
// does not build up.
func Follow(dst, base, target []float32, blocks []byte, bits int) {
	var paddedBase, paddedTarget block
	var unwanted [scaleBytes + BlockElements]byte
	for at := 0; at < len(dst); at += BlockElements {
		encoded := unwanted[:]
		if blocks != nil {
			encoded = blockAt(blocks, at, bits)
		}
		from := whole(base[at:len(dst)], &paddedBase)
		encodeBlock(encoded, whole(target[at:len(dst)], &paddedTarget), from, bits)
		decodeBlock(dst[at:], from, encoded, bits)
	}
}

func blockAt(blocks []byte, element, bits int) []byte {
	size := BlockBytes(bits)
	start := element / BlockElements * size
	return blocks[start : start+size : len(blocks)]
}

// whole returns the block at the start of values. A short one is copied to padded, which must hold zeros.
func whole(values []float32, padded *block) *block {
	if len(values) >= BlockElements {
		return (*block)(values)
	}
	copy(padded[:], values)
	return padded
}

// encodeBlock encodes target − base.
func encodeBlock(encoded []byte, target, base *block, bits int) {
	var difference block
	largest := math.Float32frombits(subtractBlock(&difference, target, base))
	limit := float32(int(1)<<(bits-1) - 1)
	scale := math.Float32frombits(math.Float32bits(largest*(1/limit)) & scaleMask)
	divisor := scale
	switch {
	case scale < smallestScale:
		scale, divisor, difference = 0, 1, zeroBlock
	case !(scale <= math.MaxFloat32):
		scale, divisor, difference = math.Float32frombits(0x7fc00000), 1, zeroBlock
	}
	binary.LittleEndian.PutUint32(encoded, math.Float32bits(scale))
	writeCodes(encoded[scaleBytes:], &difference, divisor, bits)
}

// decodeBlock writes as much of the block as dst has room for.
func decodeBlock(dst []float32, base *block, encoded []byte, bits int) {
	scale := math.Float32frombits(binary.LittleEndian.Uint32(encoded))
	if len(dst) >= BlockElements {
		addCodes((*block)(dst), base, encoded[scaleBytes:], scale, bits)
		return
	}
	var padded block
	addCodes(&padded, base, encoded[scaleBytes:], scale, bits)
	copy(dst, padded[:])
}

// subtractLoop returns the bits of the largest magnitude. As an integer, that of a NaN is larger than any other.
func subtractLoop(difference, target, base *block) (largest uint32) {
	for i := range difference {
		difference[i] = target[i] - base[i]
		largest = max(largest, math.Float32bits(difference[i])&^(1<<31))
	}
	return largest
}

func writeCodesLoop(codes []byte, values *block, scale float32, bits int) {
	code := func(i int) int { return int(math.RoundToEven(float64(values[i] / scale))) }
	for i := range BlockElements * bits / 8 {
		if bits == 8 {
			codes[i] = byte(code(i))
		} else {
			codes[i] = byte(code(i)+8) | byte(code(i+BlockElements/2)+8)<<4
		}
	}
}

func addCodesLoop(dst, base *block, codes []byte, scale float32, bits int) {
	for i := range dst {
		var code int
		switch {
		case bits == 8:
			code = int(int8(codes[i]))
		case i < BlockElements/2:
			code = int(codes[i]&15) - 8
		default:
			code = int(codes[i-BlockElements/2]>>4) - 8
		}
		dst[i] = base[i] + float32(float32(code)*scale)
	}
}
