package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// The functions of rounds.go in package kernel. AVX2 is as fast as the memory that they read.
func roundFunctions() {
	fourAtATime("addWeightedFloat32", func(wide, narrow operand.Mem, scalar, value reg.VecVirtual) {
		asm.PREFETCHT0(narrow.Offset(prefetchBytes))
		asm.VCVTPS2PD(narrow, value)
		asm.VMULPD(scalar, value, value)
		asm.VADDPD(wide, value, value)
		asm.VMOVUPD(value, wide)
	})
	addFourFunction()
	fourAtATime("divideFloat32", func(wide, narrow operand.Mem, scalar, value reg.VecVirtual) {
		asm.VMOVUPD(wide, value)
		asm.VDIVPD(scalar, value, value)
		asm.VCVTPD2PSY(value, value.AsX())
		asm.VMOVUPS(value.AsX(), narrow)
	})
	carriesFunction()
	addSquaresFunction()
}

func declare(name, signature string) {
	asm.Function(name)
	asm.Attributes(build.NOSPLIT)
	asm.SignatureExpr(signature)
}

// countUp repeats body for index = 0, stride, … below the argument "count", which is positive.
func countUp(stride uint8, body func(index reg.Register)) {
	index, count, again := asm.GP64(), argument("count"), newLabel("again")
	asm.XORQ(index, index)
	asm.Label(again)
	body(index)
	asm.ADDQ(operand.U8(stride), index)
	asm.CMPQ(index, count)
	asm.JB(operand.LabelRef(again))
}

func fourAtATime(name string, body func(wide, narrow operand.Mem, scalar, value reg.VecVirtual)) {
	declare(name, "func(sums, values *byte, count int, scalar float64)")
	sums, values, scalar := argument("sums"), argument("values"), asm.YMM()
	asm.VBROADCASTSD(asm.Load(asm.Param("scalar"), asm.XMM()), scalar)
	countUp(4, func(index reg.Register) {
		body(operand.Mem{Base: sums, Index: index, Scale: 8}, operand.Mem{Base: values, Index: index, Scale: 4}, scalar,
			asm.YMM())
	})
	asm.VZEROUPPER()
	asm.RET()
}

func carriesFunction() {
	declare("carriesAVX2", "func(words *byte, count int, mask, addend uint64, lanes *byte)")
	broadcast := func(name string) reg.VecVirtual {
		all := asm.YMM()
		asm.VMOVQ(argument(name), all.AsX())
		asm.VPBROADCASTQ(all.AsX(), all)
		return all
	}
	words, mask, addend, all := argument("words"), broadcast("mask"), broadcast("addend"), asm.YMM()
	asm.VPXOR(all, all, all)
	countUp(4, func(index reg.Register) {
		value := asm.YMM()
		asm.VPAND(operand.Mem{Base: words, Index: index, Scale: 8}, mask, value)
		asm.VPADDQ(addend, value, value)
		asm.VPOR(value, all, all)
	})
	asm.VMOVDQU(all, operand.Mem{Base: argument("lanes")})
	asm.VZEROUPPER()
	asm.RET()
}

// addFourFunction adds four sources in order, a cache line of each at a time. The memory serves several streams faster
// than one.
func addFourFunction() {
	declare("addFourWeightedFloat32", "func(sums *byte, sources *[4]*byte, count int, weights *[4]float64)")
	sums, sourceList, weightList := argument("sums"), argument("sources"), argument("weights")
	var sources [4]reg.Register
	var weights [4]reg.VecVirtual
	for i := range sources {
		sources[i], weights[i] = asm.GP64(), asm.YMM()
		asm.MOVQ(operand.Mem{Base: sourceList, Disp: 8 * i}, sources[i])
		asm.VBROADCASTSD(operand.Mem{Base: weightList, Disp: 8 * i}, weights[i])
	}
	countUp(16, func(index reg.Register) {
		for _, source := range sources {
			asm.PREFETCHT0(operand.Mem{Base: source, Index: index, Scale: 4, Disp: prefetchBytes})
		}
		for at := 0; at < 16; at += 4 {
			wide, sum := operand.Mem{Base: sums, Index: index, Scale: 8, Disp: 8 * at}, asm.YMM()
			asm.VMOVUPD(wide, sum)
			for i, source := range sources {
				value := asm.YMM()
				asm.VCVTPS2PD(operand.Mem{Base: source, Index: index, Scale: 4, Disp: 4 * at}, value)
				asm.VMULPD(weights[i], value, value)
				asm.VADDPD(sum, value, sum)
			}
			asm.VMOVUPD(sum, wide)
		}
	})
	asm.VZEROUPPER()
	asm.RET()
}

// addSquaresFunction may fuse, because the square of a float32 is exact in float64.
func addSquaresFunction() {
	declare("addSquaresFloat32", "func(lanes, values *byte, count int)")
	lanes, values := argument("lanes"), argument("values")
	var sums [4]reg.VecVirtual
	for i := range sums {
		sums[i] = asm.YMM()
		asm.VMOVUPD(operand.Mem{Base: lanes, Disp: 32 * i}, sums[i])
	}
	countUp(16, func(index reg.Register) {
		line := operand.Mem{Base: values, Index: index, Scale: 4}
		asm.PREFETCHT0(line.Offset(prefetchBytes))
		for i, sum := range sums {
			value := asm.YMM()
			asm.VCVTPS2PD(line.Offset(16*i), value)
			asm.VFMADD231PD(value, value, sum)
		}
	})
	for i, sum := range sums {
		asm.VMOVUPD(sum, operand.Mem{Base: lanes, Disp: 32 * i})
	}
	asm.VZEROUPPER()
	asm.RET()
}
