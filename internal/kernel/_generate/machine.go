package main

import (
	"fmt"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	sliceHeaderBytes = 24
	prefetchBytes    = 2 << 10
)

// slot is the position of a field in kernel.Slots.
type slot int

const (
	parameters slot = iota
	velocity
	secondMoment
	maxSecondMoment
	meanGradient
	slotCount
)

var scalarNames = []string{
	"Rate", "Sign", "WeightDecay", "Shrink", "Beta1", "Gain1",
	"Beta2", "Gain2", "RootScale", "Eps", "Initial", "ProbeBeta",
}

// squares is a sum of squares in float64. A vector of float32 fills both halves.
type squares [2]vector

// machine is the registers of one assembly function.
type machine struct {
	precision
	offset, size   reg.Register // in bytes
	step, gradient reg.Register
	exchanged      reg.Register // nil if there is none
	dst, src       [slotCount]reg.Register
	store          func(value, to operand.Op)
	scalars        map[string]operand.Mem

	gradientSum, velocitySum, displacementSum squares
	checked, zeros                            vector
}

func argument(name string) reg.Register { return asm.Load(asm.Param(name), asm.GP64()) }

func newMachine(p precision) *machine {
	m := &machine{
		precision: p, offset: asm.GP64(), size: argument("size"),
		step: argument("step"), gradient: argument("gradient"), exchanged: argument("exchanged"),
		scalars: map[string]operand.Mem{},
	}
	for _, name := range scalarNames {
		m.scalars[name] = m.field(name)
		if p.size == 4 {
			rounded := zero().AsX()
			asm.VCVTSD2SS(m.field(name), rounded, rounded)
			m.scalars[name] = asm.AllocLocal(4)
			asm.VMOVSS(rounded, m.scalars[name])
		}
	}
	for _, sum := range []*squares{&m.gradientSum, &m.velocitySum, &m.displacementSum} {
		*sum = squares{zero(), zero()}
	}
	m.checked, m.zeros = zero(), zero()
	return m
}

// loadSlots finds the arrays of one rule. There are too few registers for those of all.
func (m *machine) loadSlots(used []slot) {
	pointers := func(name string) (all [slotCount]reg.Register) {
		slots := argument(name)
		for _, s := range append([]slot{parameters}, used...) {
			all[s] = asm.GP64()
			asm.MOVQ(operand.Mem{Base: slots, Disp: int(s) * sliceHeaderBytes}, all[s])
		}
		return all
	}
	m.dst, m.src = pointers("dst"), pointers("src")
}

func (m *machine) field(name string) operand.Mem {
	return operand.Mem{Symbol: operand.Symbol{Name: "Step_" + name}, Base: m.step}
}

var labels int

func newLabel(name string) string {
	labels++
	return fmt.Sprintf("%s%d", name, labels)
}

// loop runs body on each vector. There must be at least one.
func (m *machine) loop(body func()) {
	top := newLabel("loop")
	asm.XORQ(m.offset, m.offset)
	asm.Label(top)
	body()
	asm.ADDQ(operand.U8(uint8(vectorBytes)), m.offset)
	asm.CMPQ(m.offset, m.size)
	asm.JB(operand.LabelRef(top))
}

func (m *machine) when(flag string, body func())   { m.skipping(asm.JEQ, flag, body) }
func (m *machine) unless(flag string, body func()) { m.skipping(asm.JNE, flag, body) }

func (m *machine) skipping(jump func(operand.Op), flag string, body func()) {
	after := newLabel("after" + flag)
	asm.CMPB(m.field(flag), operand.U8(0))
	jump(operand.LabelRef(after))
	body()
	asm.Label(after)
}

// ifUsed skips body for a slot that the hyperparameters turn off, which is nil.
func (m *machine) ifUsed(s slot, body func()) {
	after := newLabel("unused")
	asm.TESTQ(m.dst[s], m.dst[s])
	asm.JEQ(operand.LabelRef(after))
	body()
	asm.Label(after)
}

func (m *machine) ifExchanged(body, otherwise func()) {
	plain, after := newLabel("plain"), newLabel("afterExchanged")
	asm.TESTQ(m.exchanged, m.exchanged)
	asm.JEQ(operand.LabelRef(plain))
	body()
	if otherwise != nil {
		asm.JMP(operand.LabelRef(after))
	}
	asm.Label(plain)
	if otherwise != nil {
		otherwise()
		asm.Label(after)
	}
}

// scalar broadcasts on every use: that costs only a load, and there are too few
// registers to keep them all.
func (m *machine) scalar(name string) vector          { return result(m.broadcast, m.scalars[name]) }
func (m *machine) scale(name string, a vector) vector { return m.mul(m.scalar(name), a) }

func (m *machine) at(base reg.Register) operand.Mem {
	return operand.Mem{Base: base, Index: m.offset, Scale: 1}
}

// load also prefetches: a loop has too much arithmetic for the processor to look that far ahead by itself.
func (m *machine) load(base reg.Register) vector {
	asm.PREFETCHT0(m.at(base).Offset(prefetchBytes))
	return result(asm.VMOVUPS, m.at(base))
}

func (m *machine) read(s slot) vector { return m.load(m.src[s]) }

func (m *machine) write(s slot, value vector) { m.store(value, m.at(m.dst[s])) }

func (m *machine) readGradient() vector {
	g := newVector()
	m.ifExchanged(func() {
		m.set(g, m.load(m.exchanged))
		asm.VMOVUPS(g, m.at(m.gradient))
	}, func() { m.set(g, m.load(m.gradient)) })
	m.tally(m.gradientSum, g)
	return g
}

func (m *machine) writeVelocity(v vector) {
	m.write(velocity, v)
	m.tally(m.velocitySum, v)
}

// move writes the new parameters.
func (m *machine) move(from, to vector) {
	m.write(parameters, to)
	m.ifExchanged(func() { asm.VMOVUPS(to, m.at(m.exchanged)) }, nil)
	m.tally(m.displacementSum, m.sub(to, from))
}

// check makes Sums.Check NaN if value is not finite, by adding 0·value.
func (m *machine) check(value vector) { m.vfmadd231(m.zeros, value, m.checked) }

func (m *machine) tally(sum squares, value vector) {
	for i, half := range m.widen(value) {
		asm.VFMADD231PD(half, half, sum[i])
	}
}

func (m *machine) widen(value vector) []vector {
	if m.precision.size == 8 {
		return []vector{value}
	}
	lower, upper := halves(value)
	return []vector{result(asm.VCVTPS2PD, lower), result(asm.VCVTPS2PD, upper)}
}

func (m *machine) storeSums() {
	sums := argument("sums")
	store := func(name string, parts []vector) {
		total := parts[0]
		for _, part := range parts[1:] {
			total = double.add(total, part)
		}
		for total.Size() > 16 {
			lower, upper := halves(total)
			asm.VADDPD(lower, upper, upper)
			total = upper
		}
		asm.VHADDPD(total, total, total)
		asm.VMOVSD(total, operand.Mem{Symbol: operand.Symbol{Name: "Sums_" + name}, Base: sums})
	}
	store("Gradient", m.gradientSum[:])
	store("Velocity", m.velocitySum[:])
	store("Displacement", m.displacementSum[:])
	store("Check", m.widen(m.checked))
}
