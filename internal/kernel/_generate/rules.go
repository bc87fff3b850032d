package main

// rules is in the order of the constants of kernel.Kind.
var rules = []struct {
	kind  string
	slots []slot
	body  func(m *machine)
}{
	{"Momentum", []slot{velocity}, momentum},
	{"HeavyBall", []slot{velocity}, heavyBall},
	{"SGD", []slot{velocity}, sgd},
	{"Adam", []slot{velocity, secondMoment, maxSecondMoment}, adam},
	{"Yogi", []slot{velocity, secondMoment}, yogi},
	{"Adagrad", []slot{secondMoment}, adagrad},
	{"RMSprop", []slot{velocity, secondMoment, meanGradient}, rmsprop},
	{"Lion", []slot{velocity}, lion},
}

func momentum(m *machine) {
	x, g := m.read(parameters), m.readGradient()
	v := m.add(m.scale("Beta1", m.read(velocity)), g)
	m.writeVelocity(v)
	m.move(x, m.sub(x, m.scale("Rate", v)))
}

func heavyBall(m *machine) {
	x, g := m.read(parameters), m.readGradient()
	carry := m.scale("Beta1", m.read(velocity))
	v := m.sub(carry, m.scale("Rate", g))
	next := m.add(x, v)
	m.when("Probes", func() { m.check(probeAt(m, next, v, m.scalar("ProbeBeta"))) })
	m.writeVelocity(v)
	m.move(x, next)
}

func probeAt(m *machine, x, v, beta vector) vector { return m.add(x, m.mul(beta, v)) }

// decayedGradient is the gradient after maximize and coupled weight decay.
func decayedGradient(m *machine, x vector) vector {
	g := m.scale("Sign", m.readGradient())
	m.when("Decays", func() { m.set(g, m.fma(m.scalar("WeightDecay"), x, g)) })
	return g
}

func sgd(m *machine) {
	x := m.read(parameters)
	g := decayedGradient(m, x)
	direction := m.copy(g)
	m.ifUsed(velocity, func() {
		v := direction
		m.unless("Seeds", func() { m.set(v, m.fma(m.scalar("Gain1"), g, m.scale("Beta1", m.read(velocity)))) })
		m.writeVelocity(v)
		m.when("LookAhead", func() { m.set(direction, m.fma(m.scalar("Beta1"), v, g)) })
	})
	m.move(x, m.fnma(m.scalar("Rate"), direction, x))
}

func firstMoment(m *machine, g vector) vector {
	v := m.add(m.scale("Beta1", m.read(velocity)), m.scale("Gain1", g))
	m.writeVelocity(v)
	return v
}

// scaledStep is ηd/(root + ε).
func scaledStep(m *machine, direction, root vector) vector {
	return m.div(m.scale("Rate", direction), m.add(root, m.scalar("Eps")))
}

func adam(m *machine) {
	x := m.read(parameters)
	g := decayedGradient(m, x)
	v := firstMoment(m, g)
	s := m.add(m.scale("Beta2", m.read(secondMoment)), m.mul(m.scale("Gain2", g), g))
	m.write(secondMoment, s)
	m.ifUsed(maxSecondMoment, func() {
		m.set(s, m.larger(m.read(maxSecondMoment), s))
		m.write(maxSecondMoment, s)
	})
	m.check(s)
	m.move(x, m.sub(m.scale("Shrink", x), scaledStep(m, v, m.scale("RootScale", m.sqrt(s)))))
}

func yogi(m *machine) {
	x, g := m.read(parameters), m.readGradient()
	v := firstMoment(m, g)
	old, square := m.read(secondMoment), m.mul(g, g)
	change := m.scale("Gain2", square)
	s := m.ifLess(old, square, m.add(old, change), m.ifLess(square, old, m.sub(old, change), old))
	m.write(secondMoment, s)
	m.check(s)
	m.move(x, m.sub(x, scaledStep(m, v, m.sqrt(s))))
}

func adagrad(m *machine) {
	x := m.read(parameters)
	g := decayedGradient(m, x)
	s := m.add(m.add(m.read(secondMoment), m.scalar("Initial")), m.mul(g, g))
	m.write(secondMoment, s)
	m.check(s)
	m.move(x, m.sub(x, scaledStep(m, g, m.sqrt(s))))
}

func rmsprop(m *machine) {
	x := m.read(parameters)
	g := decayedGradient(m, x)
	share := m.scale("Gain2", g)
	s := m.add(m.scale("Beta2", m.read(secondMoment)), m.mul(share, g))
	m.write(secondMoment, s)
	m.ifUsed(meanGradient, func() {
		mean := m.add(m.scale("Beta2", m.read(meanGradient)), share)
		m.write(meanGradient, mean)
		m.set(s, m.sub(s, m.mul(mean, mean)))
	})
	m.check(s)
	direction := m.div(g, m.add(m.sqrt(s), m.scalar("Eps")))
	m.ifUsed(velocity, func() {
		m.set(direction, m.add(m.scale("Beta1", m.read(velocity)), direction))
		m.writeVelocity(direction)
	})
	m.move(x, m.sub(x, m.scale("Rate", direction)))
}

func lion(m *machine) {
	x, g, old := m.read(parameters), m.scale("Sign", m.readGradient()), m.read(velocity)
	blend := m.add(m.scale("Beta1", old), m.scale("Gain1", g))
	m.writeVelocity(m.add(m.scale("Beta2", old), m.scale("Gain2", g)))
	shrunk := m.scale("Shrink", x)
	next := m.ifLess(m.zeros, blend, m.sub(shrunk, m.scalar("Rate")), shrunk)
	m.move(x, m.ifLess(blend, m.zeros, m.add(shrunk, m.scalar("Rate")), next))
}
