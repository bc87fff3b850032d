package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

type vector = reg.VecVirtual

// vectorBytes is the width of the function that is being generated: 32 for AVX2,
// or 64 for AVX-512.
var vectorBytes int

func newVector() vector {
	if vectorBytes == 64 {
		return asm.ZMM()
	}
	return asm.YMM()
}

// halves splits a vector into two registers of half its width.
func halves(value vector) (lower reg.Register, upper vector) {
	if value.Size() == 64 {
		upper = asm.YMM()
		asm.VEXTRACTF64X4(operand.U8(1), value, upper)
		return value.AsY(), upper
	}
	upper = asm.XMM()
	asm.VEXTRACTF128(operand.U8(1), value, upper)
	return value.AsX(), upper
}

type instruction = func(...operand.Op)

// precision is the instructions for one element type. Its methods take operands
// in the order of the formula.
type precision struct {
	size                                                 int
	vadd, vsub, vmul, vdiv, vmax, vsqrt, vcmp            instruction
	vfmadd213, vfnmadd213, vfmadd231, vblendm, broadcast instruction
}

var (
	single = precision{
		4, asm.VADDPS, asm.VSUBPS, asm.VMULPS, asm.VDIVPS, asm.VMAXPS, asm.VSQRTPS, asm.VCMPPS,
		asm.VFMADD213PS, asm.VFNMADD213PS, asm.VFMADD231PS, asm.VBLENDMPS, asm.VBROADCASTSS,
	}
	double = precision{
		8, asm.VADDPD, asm.VSUBPD, asm.VMULPD, asm.VDIVPD, asm.VMAXPD, asm.VSQRTPD, asm.VCMPPD,
		asm.VFMADD213PD, asm.VFNMADD213PD, asm.VFMADD231PD, asm.VBLENDMPD, asm.VBROADCASTSD,
	}
)

// result emits an instruction whose last operand is a new register.
func result(emit instruction, operands ...operand.Op) vector {
	out := newVector()
	emit(append(operands, out)...)
	return out
}

func (p precision) add(a, b vector) vector    { return result(p.vadd, b, a) }
func (p precision) sub(a, b vector) vector    { return result(p.vsub, b, a) }
func (p precision) mul(a, b vector) vector    { return result(p.vmul, b, a) }
func (p precision) div(a, b vector) vector    { return result(p.vdiv, b, a) }
func (p precision) larger(a, b vector) vector { return result(p.vmax, b, a) }
func (p precision) sqrt(a vector) vector      { return result(p.vsqrt, a) }
func (p precision) copy(a vector) vector      { return result(asm.VMOVAPS, a) }
func (p precision) set(to, from vector)       { asm.VMOVAPS(from, to) }

// fma is a·b + c, rounded once. It overwrites a.
func (p precision) fma(a, b, c vector) vector {
	p.vfmadd213(c, b, a)
	return a
}

// fnma is −a·b + c, rounded once. It overwrites a.
func (p precision) fnma(a, b, c vector) vector {
	p.vfnmadd213(c, b, a)
	return a
}

// ifLess is yes in the lanes where a < b, and no in the others.
func (p precision) ifLess(a, b, yes, no vector) vector {
	const lessThan = 0x11
	if vectorBytes == 64 {
		mask := asm.K()
		p.vcmp(operand.U8(lessThan), b, a, mask)
		return result(p.vblendm, yes, no, mask)
	}
	mask, out := result(p.vcmp, operand.U8(lessThan), b, a), newVector()
	asm.VBLENDVPS(mask, yes, no, out) // a lane's mask is all ones, so this serves float64 too
	return out
}

func zero() vector {
	out := newVector()
	asm.VXORPS(out, out, out)
	return out
}
