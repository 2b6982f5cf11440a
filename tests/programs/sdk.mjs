// A user's program for E2B's JavaScript SDK. It fails on the first surprise.
import assert from 'node:assert/strict'
import { CommandExitError, FileNotFoundError, Sandbox } from 'e2b'

async function until(probe) {
  for (let turn = 0; !(await probe()); turn++) {
    assert.ok(turn < 3000, `gave up on ${probe}`)
    await new Promise((go) => setTimeout(go, 100))
  }
}

const metadata = { 'a b': '50% & é' }
let sandbox = await Sandbox.create({ metadata, envs: { A: 'b' }, timeoutMs: 900_000 })
assert.equal((await sandbox.commands.run('echo $A é')).stdout, 'b é\n')
await assert.rejects(sandbox.commands.run('exit 3'), (error) => error instanceof CommandExitError && error.exitCode === 3)

const cat = await sandbox.commands.run('cat', { background: true, stdin: true })
await sandbox.commands.sendStdin(cat.pid, 'typed')
await sandbox.commands.closeStdin(cat.pid)
assert.equal((await cat.wait()).stdout, 'typed')

let screen = ''
const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData: (bytes) => (screen += Buffer.from(bytes)) })
await sandbox.pty.resize(terminal.pid, { cols: 101, rows: 33 })
await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
await terminal.wait()
assert.match(screen, /33 101/)

const events = []
await sandbox.files.makeDir('watched')
const watch = await sandbox.files.watchDir('watched', (event) => events.push(event), { recursive: true })
await sandbox.files.write([{ path: 'watched/a "é".txt', data: 'one' }, { path: 'watched/b', data: new Blob(['two']) }])
await until(() => events.some((event) => event.name === 'b'))
await watch.stop()
assert.deepEqual((await sandbox.files.list('watched')).map((entry) => entry.name).sort(), ['a "é".txt', 'b'])
await assert.rejects(sandbox.files.read('missing'), FileNotFoundError)
assert.equal(await (await fetch(await sandbox.downloadUrl('watched/b'))).text(), 'two')

assert.ok((await sandbox.getMetrics())[0].memTotal > 0)
await sandbox.updateNetwork({ denyOut: ['0.0.0.0/0'] })
assert.deepEqual((await sandbox.getInfo()).network.denyOut, ['0.0.0.0/0'])
assert.deepEqual([await sandbox.pause(), await sandbox.pause(), await sandbox.isRunning()], [true, false, false])
const paused = await Sandbox.list({ query: { metadata, state: ['paused'] } }).nextItems()
assert.deepEqual(paused.map((it) => it.sandboxId), [sandbox.sandboxId])

sandbox = await Sandbox.connect(sandbox.sandboxId)
const [child] = await sandbox.fork()
const { snapshotId } = await child.createSnapshot()
const grandchild = await Sandbox.create(snapshotId)
assert.equal(await grandchild.files.read('watched/a "é".txt'), 'one')
assert.ok(await Sandbox.deleteSnapshot(snapshotId))
assert.deepEqual([await Sandbox.kill(sandbox.sandboxId), await Sandbox.kill(sandbox.sandboxId)], [true, false])
console.log('done')
